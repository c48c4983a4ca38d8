"use strict";
// Lanes are drawn on a canvas, and only the rows in sight exist, so the number of jobs hardly matters.
// Whatever came from a job goes into the page as text, never as markup.

const ROW_HEIGHT = 24;
const AXIS_HEIGHT = 20;
const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("data").textContent);
const total = Math.max(run.seconds, 0.001);
const critical = new Set(run.critical_path);
const ran = run.jobs.filter((job) => job.start !== null);
const laneHeight = Math.min(22, 280 / Math.max(run.lanes, 1));
const canvas = byId("lanes");

let view = { from: 0, to: total };
let listed = run.jobs;
let chosen = null;

function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)}ms`;
  if (seconds < 60) return `${+seconds.toFixed(2)}s`;
  const whole = Math.round(seconds);
  if (whole < 3600) return `${Math.floor(whole / 60)}m${whole % 60}s`;
  return `${Math.floor(whole / 3600)}h${Math.floor(whole / 60) % 60}m`;
}

function describeUsage(usage) {
  const parts = [];
  if (usage?.input_tokens != null) {
    parts.push(`${usage.input_tokens.toLocaleString()} tokens in, ${(usage.output_tokens ?? 0).toLocaleString()} out`);
  }
  if (usage?.cost_usd != null) parts.push(`$${usage.cost_usd.toFixed(4)}`);
  return parts;
}

function labelOf(job) {
  const about = job.name ?? job.item_key ?? job.item;
  return about ? `${job.key}  ${about.slice(0, 80)}` : job.key;
}

function showHeader() {
  const busy = ran.reduce((sum, job) => sum + job.end - job.start, 0);
  const counts = Object.entries(run.counts).map(([status, count]) => `${count.toLocaleString()} ${status}`);
  Object.assign(byId("verdict"), { className: run.status, textContent: run.status });
  byId("name").textContent = run.name ?? "";
  byId("figures").textContent = [
    ...(run.mock ? ["a mock run"] : []),
    ...counts,
    `${duration(run.seconds)}, against ${duration(busy)} one after another`,
    `at most ${run.lanes} at once`,
    ...describeUsage(run.usage),
  ].join(" · ");
  byId("error").textContent = run.error?.message ?? "";
  document.title = `${run.status}: ${run.name ?? "ci-parallel"}`;
}

// The lanes

function drawLanes() {
  const width = canvas.clientWidth;
  const height = AXIS_HEIGHT + laneHeight * Math.max(run.lanes, 1);
  canvas.style.height = `${height}px`;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  const styles = getComputedStyle(document.documentElement);
  const palette = {};
  const colour = (name) => (palette[name] ??= styles.getPropertyValue(`--${name}`));
  const x = (seconds) => ((seconds - view.from) / (view.to - view.from)) * width;
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";

  const rough = Math.max(0.001, (view.to - view.from) / (width / 110));
  const power = 10 ** Math.floor(Math.log10(rough));
  const tick = [1, 2, 5, 10].map((factor) => factor * power).find((step) => step >= rough);
  for (let at = Math.ceil(view.from / tick) * tick; at <= view.to; at += tick) {
    pen.fillStyle = colour("line");
    pen.fillRect(x(at), 0, 1, height);
    pen.fillStyle = colour("quiet");
    pen.fillText(duration(at), x(at) + 4, 8);
  }

  const visible = ran.filter((job) => job.end >= view.from && job.start <= view.to);
  // Trouble is drawn last, so that no neighbour hides it.
  visible.sort((one, other) => (one.status !== "completed") - (other.status !== "completed"));
  for (const job of visible) {
    const [left, top] = [x(job.start), AXIS_HEIGHT + job.lane * laneHeight];
    const length = Math.max(job.status === "completed" ? 0.6 : 2, x(job.end) - left - 1);
    const thickness = laneHeight > 5 ? laneHeight - 3 : laneHeight;
    pen.fillStyle = colour(job.status);
    pen.fillRect(left, top, length, thickness);
    pen.fillStyle = colour("backoff");
    for (const { at, delay } of job.retries) {
      pen.fillRect(x(at), top, Math.max(1, x(Math.min(at + delay, job.end)) - x(at)), thickness);
    }
    if (job === chosen || (critical.has(job.key) && length > 3)) {
      pen.strokeStyle = colour(job === chosen ? "text" : "critical");
      pen.lineWidth = job === chosen ? 2.5 : 1.5;
      pen.strokeRect(left, top, length, thickness);
    }
    if (laneHeight > 14 && length > 30 && pen.measureText(job.key).width < length - 8) {
      pen.fillStyle = "#fff";
      pen.fillText(job.key, left + 4, top + thickness / 2 + 0.5);
    }
  }
}

function timeAt(event) {
  return view.from + (event.offsetX / canvas.clientWidth) * (view.to - view.from);
}

function jobAt(event) {
  const lane = Math.floor((event.offsetY - AXIS_HEIGHT) / laneHeight);
  const [at, slack] = [timeAt(event), (2 * (view.to - view.from)) / canvas.clientWidth];
  const near = ran.filter((job) => job.lane === lane && job.start - slack <= at && at <= job.end + slack);
  return near.find((job) => job.status === "failed") ?? near.find((job) => job.start <= at && at <= job.end) ?? near[0];
}

function look(from, span) {
  span = Math.min(total, Math.max(span, 0.005));
  from = Math.min(total - span, Math.max(0, from));
  view = { from, to: from + span };
  drawLanes();
}

canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  const [at, factor] = [timeAt(event), Math.exp(event.deltaY / 400)];
  look(at - (at - view.from) * factor, (view.to - view.from) * factor);
});
canvas.addEventListener("mousemove", (event) => {
  const span = view.to - view.from;
  if (event.buttons) look(view.from - (event.movementX / canvas.clientWidth) * span, span);
  else canvas.title = jobAt(event)?.key ?? "";
});
canvas.addEventListener("dblclick", () => look(0, total));
canvas.addEventListener("click", (event) => choose(jobAt(event) ?? chosen, true));

// The list of jobs

const FILTERS = {
  "all jobs": () => true,
  "critical path": (job) => critical.has(job.key),
  retried: (job) => job.retries.length > 0,
  ...Object.fromEntries(Object.keys(run.counts).map((status) => [status, (job) => job.status === status])),
};

function bar(className, from, to) {
  const piece = element("b", className);
  piece.style.left = `${(100 * from) / total}%`;
  piece.style.width = `${(100 * (to - from)) / total}%`;
  return piece;
}

function rowOf(job, position) {
  const row = element("button", job === chosen ? "chosen" : "");
  const track = element("span", "track");
  if (job.ready !== null) track.append(bar("queued", job.ready, job.start ?? job.end));
  if (job.start !== null) {
    track.append(bar(job.status + (critical.has(job.key) ? " critical" : ""), job.start, job.end));
    track.append(...job.retries.map(({ at, delay }) => bar("backoff", at, Math.min(at + delay, job.end))));
  }
  const time = job.start === null ? "" : duration(job.end - job.start);
  row.append(element("i", job.status), element("span", "key", labelOf(job)), track, element("span", "time", time));
  row.style.top = `${position * ROW_HEIGHT}px`;
  row.addEventListener("click", () => choose(job, false));
  return row;
}

function drawRows() {
  const { scrollTop, clientHeight } = byId("scroller");
  const first = Math.floor(scrollTop / ROW_HEIGHT);
  const inSight = listed.slice(first, first + Math.ceil(clientHeight / ROW_HEIGHT) + 2);
  byId("rows").replaceChildren(...inSight.map((job, offset) => rowOf(job, first + offset)));
}

function filter() {
  const [words, test] = [byId("search").value.toLowerCase(), FILTERS[byId("only").value]];
  listed = run.jobs.filter((job) => test(job) && labelOf(job).toLowerCase().includes(words));
  byId("shown").textContent = `${listed.length.toLocaleString()} of ${run.jobs.length.toLocaleString()}`;
  byId("rows").style.height = `${listed.length * ROW_HEIGHT}px`;
  drawRows();
}

// One job

function describeChanges({ key, rounds, files, patch }) {
  return `${key}: ${rounds} round${rounds === 1 ? "" : "s"}; changed ${files.join(", ") || "nothing"}; ${patch}`;
}

function showDetails(job) {
  const facts = [job.status, ...["tolerated", "reused"].filter((word) => job[word])];
  if (job.start !== null) {
    facts.push(`queued ${duration(job.start - (job.ready ?? job.start))}`, `ran ${duration(job.end - job.start)}`);
  }
  const sections = {
    Item: job.item,
    Error: job.error && `${job.error.code}: ${job.error.message}`,
    Reason: job.status === "skipped" && job.reason,
    Retries: job.retries.map((retry, index) => `attempt ${index + 1}: ${retry.error}`).join("\n"),
    Request: Object.entries(job.request).map(([name, value]) => `${name}: ${value}`).join("\n"),
    Response: job.response,
    Stderr: job.stderr,
    Log: job.log_file,
    Worktree: run.changes.filter(({ key }) => job.key === key || job.key.startsWith(`${key}@`)).map(describeChanges).join("\n"),
  };
  byId("details").replaceChildren(
    element("h2", "", job.key),
    element("p", "quiet", [...facts, ...describeUsage(job.usage)].join(" · ")),
    ...Object.entries(sections).flatMap(([title, text]) => (text ? [element("h3", "", title), element("pre", "", text)] : [])),
  );
}

function choose(job, reveal) {
  if (!job) return;
  chosen = job;
  const scroller = byId("scroller");
  if (reveal) scroller.scrollTop = listed.indexOf(job) * ROW_HEIGHT - scroller.clientHeight / 2;
  showDetails(job);
  drawLanes();
  drawRows();
}

byId("only").append(...Object.keys(FILTERS).map((name) => element("option", "", name)));
byId("filters").addEventListener("input", filter);
byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("scroller").addEventListener("scroll", drawRows);
addEventListener("resize", () => (drawLanes(), drawRows()));

showHeader();
drawLanes();
filter();
choose(run.jobs.find((job) => job.status === "failed") ?? run.jobs[0], true);
