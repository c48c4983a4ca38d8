// The run, and how its values are written.
// Whatever came from a job goes into the page as text, never as markup.

const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("data").textContent);
const total = Math.max(run.seconds, 0.001);
const critical = new Set(run.critical_path);

// A status is never told by its colour alone.
const SYMBOLS = {
  completed: "✓",
  failed: "✕",
  tolerated: "!",
  rejected: "≠",
  superseded: "↻",
  cancelled: "⊘",
  skipped: "–",
  unfinished: "?",
  unstarted: "○",
};

function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function statusOf(row) {
  if (row.rejection) return "rejected";
  return ["superseded", "tolerated"].find((word) => row[word]) ?? row.status;
}

// What a row says in place of a time, if nothing ran for it.
function fateOf(row) {
  const fates = row.kind === "patch" ? { completed: "applied", failed: "left out" } : {};
  return fates[row.status] ?? (row.reused ? "reused" : statusOf(row));
}

function ranFor(row) {
  return row.start === null || row.reused ? null : row.end - row.start;
}

function queuedFor(row) {
  return row.start === null || row.ready === null ? null : Math.max(0, row.start - row.ready);
}

function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)}ms`;
  if (seconds < 59.995) return `${+seconds.toFixed(2)}s`;
  const whole = Math.round(seconds);
  if (whole < 3600) return `${Math.floor(whole / 60)}m${whole % 60}s`;
  return `${Math.floor(whole / 3600)}h${Math.floor(whole / 60) % 60}m`;
}

// Exact to the millisecond, so that no two ticks of the axis read the same.
function moment(milliseconds) {
  const parts = [
    [Math.floor(milliseconds / 3600000), "h"],
    [Math.floor(milliseconds / 60000) % 60, "m"],
    [(milliseconds % 60000) / 1000, "s"],
  ];
  return parts.map(([count, unit]) => (count ? count + unit : "")).join("") || "0s";
}

function describeUsage(usage) {
  const parts = [];
  if (usage?.input_tokens != null) {
    parts.push(`${usage.input_tokens.toLocaleString()} tokens in, ${(usage.output_tokens ?? 0).toLocaleString()} out`);
  }
  if (usage?.cost_usd != null) parts.push(`$${usage.cost_usd.toFixed(4)}`);
  return parts;
}
