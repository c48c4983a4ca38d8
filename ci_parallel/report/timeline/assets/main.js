// Puts the page together.

const CONTROLS = ["search", "only", "order"];
const chart = new Chart(byId("lanes"), (row) => (reveal(row), openDetails()));
const list = new List(byId("list"), (row) => select(row), openDetails);

function openDetails() {
  byId("details").scrollIntoView({ block: "nearest" });
}

function showHeader() {
  Object.assign(byId("verdict"), { className: run.status, textContent: run.status });
  byId("name").textContent = run.name ?? "";
  byId("figures").textContent = [...run.figures, `at most ${run.lanes} at once`].join(" · ");
  byId("origin").textContent = [
    run.started_at && `${run.started_at.slice(0, 19).replace("T", " ")} UTC`,
    run.run_id && `run ${run.run_id}`,
    run.commit && `commit ${run.commit.slice(0, 12)}`,
    run.shard && `shard ${run.shard.number}/${run.shard.total}`,
  ].filter(Boolean).join(" · ");
  document.title = `${run.status}: ${run.name ?? "ci-parallel"}`;
}

function showError() {
  const message = run.error?.message ?? (run.status === "unfinished" && "The run was killed, or is still running.");
  if (!message) return;
  byId("error").hidden = false;
  byId("error").querySelector("summary").textContent = message.split("\n")[0].replace(/:$/, "");
  byId("error").querySelector("pre").textContent = message;
}

function showLegend() {
  const used = new Set([...run.rows.map(statusOf), ...chart.bars.map((bar) => bar.status)]);
  for (const status of Object.keys(SYMBOLS).filter((one) => used.has(one))) {
    const entry = element("span", status);
    entry.append(element("span", "symbol", SYMBOLS[status]), status === "superseded" ? " tried again" : ` ${status}`);
    byId("legend").append(entry);
  }
  if (critical.size) byId("legend").append(element("span", "", "underlined: the critical path"));
}

function controls() {
  return Object.fromEntries(CONTROLS.map((name) => [name, byId(name).value]));
}

// The address names the selected job, so that it can be sent to somebody.
// The page keeps its controls itself. A browser would restore them only after the list is drawn.
function remember() {
  try {
    history.replaceState(controls(), "", `#${list.selected ? `job=${encodeURI(list.selected.key)}` : ""}`);
  } catch {
    // Some browsers limit how often, and the page works without it.
  }
}

function rowInAddress() {
  const key = new URLSearchParams(location.hash.slice(1)).get("job");
  const rows = key === null ? [] : run.rows;
  // A group may have no row of its own.
  const isWithin = (row) => ["/", "[", "@"].some((mark) => row.key.startsWith(key + mark));
  return rows.find((row) => row.key === key) ?? mostTelling(rows.filter(isWithin));
}

// A job says more than a group, since it has output.
function mostTelling(rows) {
  return rows.find((row) => row.is_trouble && row.spans) ?? rows.find((row) => row.is_trouble) ?? rows[0];
}

function select(row) {
  showDetails(byId("details"), row);
  chart.select(row);
  list.select(row);
  remember();
}

// Selects a job that the search or the filter may be hiding.
function reveal(row) {
  if (!list.rows.includes(row)) {
    byId("search").value = "";
    byId("only").selectedIndex = 0;
    showList();
  }
  select(row);
}

function showList() {
  list.show(controls());
  const jobs = list.rows.filter(isCounted).length;
  const all = Object.values(run.counts).reduce((sum, count) => sum + count, 0);
  const others = list.rows.length - jobs;
  byId("shown").textContent = [
    `${jobs.toLocaleString()} of ${all.toLocaleString()} jobs`,
    others && `${others.toLocaleString()} other row${others === 1 ? "" : "s"}`,
    run.unlisted && `${run.unlisted.toLocaleString()} that never started have no row`,
  ].filter(Boolean).join("; ");
}

function applyControls() {
  showList();
  select(list.rows.includes(list.selected) ? list.selected : mostTelling(list.rows));
}

function followAddress() {
  const row = rowInAddress();
  if (row) {
    reveal(row);
    openDetails();
  }
  return row;
}

function start() {
  const earlier = history.state ?? {};
  const filters = Object.keys(FILTERS).filter((name, at) => !at || run.rows.some(FILTERS[name]));
  byId("only").append(...filters.map((name) => element("option", "", name)));
  byId("order").append(...Object.keys(ORDERS).map((name) => element("option", "", name)));
  for (const name of CONTROLS.filter((one) => one in earlier)) {
    byId(name).value = earlier[name];
    if (byId(name).selectedIndex < 0) byId(name).selectedIndex = 0;
  }
  byId("filters").addEventListener("input", applyControls);
  byId("filters").addEventListener("submit", (event) => (event.preventDefault(), openDetails()));
  addEventListener("hashchange", followAddress);
  showHeader();
  showError();
  showLegend();
  chart.draw();
  showList();
  if (!followAddress()) select(mostTelling(list.rows));
}

start();
