// Puts the page together.

const CONTROLS = ["search", "only", "order"];
const chart = new Chart(byId("lanes"), (row) => select(row));
const list = new List(byId("list"), (row) => select(row), () => byId("details").scrollIntoView({ block: "nearest" }));

function showHeader() {
  const count = (word) => run.rows.filter((row) => row[word] && row.spans && !row.superseded).length;
  const counts = Object.entries(run.counts).map(([status, number]) => {
    const tolerated = status === "failed" && count("tolerated");
    return `${number.toLocaleString()} ${status}${tolerated ? ` (${tolerated.toLocaleString()} tolerated)` : ""}`;
  });
  const busy = run.rows.flatMap((row) => row.spans ?? []).reduce((sum, span) => sum + span.end - span.start, 0);
  Object.assign(byId("verdict"), { className: run.status, textContent: run.status });
  byId("name").textContent = run.name ?? "";
  byId("figures").textContent = [
    ...(run.mock ? ["a mock run"] : []),
    ...counts,
    ...["reused", "cached", "flaky"].filter(count).map((word) => `${count(word).toLocaleString()} ${word}`),
    `${duration(run.seconds)}, against ${duration(busy)} one after another`,
    `at most ${run.lanes} at once`,
    ...describeUsage(run.usage),
  ].join(" · ");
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
  byId("legend").append(element("span", "", "underlined: the critical path"));
}

// The page keeps its controls itself. A browser would restore them only after the list is drawn.
function remember() {
  const controls = Object.fromEntries(CONTROLS.map((name) => [name, byId(name).value]));
  try {
    history.replaceState({ ...controls, key: list.selected?.key }, "");
  } catch {
    // Some browsers limit how often, and the page works without it.
  }
  return controls;
}

function select(row) {
  showDetails(byId("details"), row);
  chart.select(row);
  list.select(row);
  remember();
}

function applyControls() {
  list.show(remember());
  const more = run.unlisted ? `, and ${run.unlisted.toLocaleString()} more that never started` : "";
  byId("shown").textContent = `${list.rows.length.toLocaleString()} of ${run.rows.length.toLocaleString()}${more}`;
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
  byId("filters").addEventListener("submit", (event) => event.preventDefault());
  showHeader();
  showError();
  showLegend();
  chart.draw();
  applyControls();
  // A job says more than a group, since it has output.
  const preferences = [(row) => row.key === earlier.key, (row) => row.is_trouble && row.spans, (row) => row.is_trouble, () => true];
  const first = preferences.map((isWanted) => list.rows.find(isWanted)).find(Boolean);
  if (first) select(first);
}

start();
