// All that is known of one job.

function block(content, className = "") {
  const pre = element("pre", className);
  pre.append(content);
  return pre;
}

function section(title, text, render = terminalText) {
  return text ? [element("h3", "", title), block(render(text))] : [];
}

function outputSection(title, text) {
  return text ? [element("h3", "", title), block(terminalText(text), "output")] : [];
}

function folded(title, text) {
  const details = element("details");
  details.append(element("summary", "", title), block(terminalText(text), "output"));
  return details;
}

function link(title, name) {
  if (!/^(logs|patches)\/[\w.@-]+$/.test(name ?? "")) return [];
  const paragraph = element("p");
  paragraph.append(Object.assign(element("a", "", name), { href: run.bases[location.protocol === "file:" ? "file" : "served"] + name }));
  return [element("h3", "", title), paragraph];
}

// What each failed attempt printed, and then the last one, which a job that waits to retry lacks.
// A job that printed nothing at first has fewer parts in its log than it had attempts.
function attemptsOf(row) {
  const printed = [...(row.printed ?? []), ...(isWaitingToRetry(row) ? [""] : [])];
  const count = Math.max(row.retries.length + 1, printed.length);
  return Array.from({ length: count }, (_, at) => printed[at - count + printed.length] ?? "");
}

function isWaitingToRetry(row) {
  return row.retries.length > 0 && row.spans.length === row.retries.length;
}

function lastOutputOf(row) {
  return attemptsOf(row).at(-1) || [row.response, row.stderr].filter(Boolean).join("\n");
}

function earlierAttempts(row) {
  const printed = attemptsOf(row);
  return row.retries.map((retry, at) => folded(`Attempt ${at + 1}: ${retry.error}`, printed[at] || retry.error));
}

// For a round, the job's other rounds. For a step with rounds, all that ran in them.
function otherRounds(row) {
  const withoutRounds = (key) => key.replace(/@\d+/g, "");
  const isRelated = ({ key }) => key.startsWith(`${row.key}@`) || withoutRounds(key) === withoutRounds(row.key);
  return run.rows
    .filter((other) => other !== row && other.key.includes("@") && isRelated(other))
    .map((other) => folded(`Round ${other.key}: ${other.rejection ? `rejected: ${other.rejection.message}` : other.status}`, lastOutputOf(other) || other.error?.message || "No output"));
}

function worktreeOf(row) {
  const isAround = ({ key }) => row.key === key || row.key.startsWith(`${key}@`) || row.name === key;
  return run.changes.filter(isAround).flatMap(({ label, rounds, files, patch, diff, patch_file }) => [
    ...section("Worktree", `${label}: ${rounds} round${rounds === 1 ? "" : "s"}; changed ${files.join(", ") || "nothing"}; ${patch}`),
    ...section("Diff", diff, diffText),
    ...link("Patch", patch_file),
  ]);
}

function factsOf(row) {
  const facts = [row.rejection ? "rejected" : row.kind === "patch" ? fateOf(row) : row.status, ...["tolerated", "superseded", "flaky", "reused", "cached"].filter((word) => row[word])];
  if (queuedFor(row) !== null) facts.push(`queued ${duration(queuedFor(row))}`);
  if (isWaitingToRetry(row)) facts.push("it was waiting to retry");
  if (ranFor(row) !== null) facts.push(`ran ${row.status === "unfinished" ? "at least " : ""}${duration(ranFor(row))}${row.retries.length ? " with its retries and their delays" : ""}`);
  if (row.cache_miss) facts.push(`cache miss: ${row.cache_miss}`);
  return [...facts, ...describeUsage(row.usage)];
}

function showDetails(panel, row) {
  if (!row) return panel.replaceChildren(element("p", "quiet", "No job matches."));
  const transcript = row.kind !== "run" && attemptsOf(row).at(-1);
  const request = Object.entries(row.request ?? {}).map(([name, value]) => `${name}: ${value}`);
  const isCommand = row.kind === "run";
  panel.replaceChildren(
    element("h2", "", row.label),
    element("p", "quiet", factsOf(row).join(" · ")),
    ...section("Error", row.error && `${row.error.code}: ${row.error.message}`),
    ...section("Rejected", row.rejection && `${row.rejection.code}: ${row.rejection.message}`),
    ...section("Reason", row.status === "skipped" && row.reason),
    ...outputSection(isCommand ? "Output" : "Response", isCommand ? lastOutputOf(row) : row.response),
    ...outputSection("Output", transcript && transcript.trim() !== row.response?.trim() && transcript),
    ...earlierAttempts(row),
    ...otherRounds(row),
    ...link("Log", row.log_file),
    ...section("Item", row.item ?? row.outer_item),
    ...section("Request", request.join("\n") || row.command),
    ...worktreeOf(row),
  );
  panel.scrollTop = 0;
  for (const pre of panel.querySelectorAll("pre")) {
    // One that scrolls must take the focus, and a folded one cannot be measured yet.
    if (pre.scrollHeight > pre.clientHeight || pre.closest("details")) pre.tabIndex = 0;
    if (pre.className === "output" && row.is_trouble) pre.scrollTop = pre.scrollHeight;
  }
}
