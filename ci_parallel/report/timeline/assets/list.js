// The list of jobs. Only the rows in sight exist, so the focus stays on the list and never on a row.

const ROW_HEIGHT = 26;

// A filter that is named like one of the run's figures lists the jobs which that figure counts.
const isCounted = (row) => "counted_as" in row;
const hasStatus = (status) => (row) => (row.counted_as ?? (row.is_trouble && row.status)) === status;
const FILTERS = {
  "all jobs": () => true,
  ...Object.fromEntries(Object.keys(SYMBOLS).map((status) => [status, hasStatus(status)])),
  tolerated: (row) => row.tolerated && !row.superseded,
  rejected: (row) => row.rejection,
  superseded: (row) => row.superseded,
  "critical path": (row) => critical.has(row.key),
  retried: (row) => row.retries.length > 0,
  ...Object.fromEntries(["flaky", "reused", "cached"].map((word) => [word, (row) => row[word] && isCounted(row)])),
};
// What the rows are sorted by, the greatest first.
const ORDERS = { "by start": null, "by duration": ranFor, "by queue time": queuedFor };

// Every word must be in the label, the item, an item around the job, the command or an error.
function matcherFor(search) {
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  return (row) => {
    const texts = [row.label, row.item, row.outer_item, row.command, row.error?.code, row.error?.message, row.rejection?.message];
    row.searched ??= [...texts, ...row.retries.map((retry) => retry.error)].join("\n").toLowerCase();
    return words.every((word) => row.searched.includes(word));
  };
}

function trackOf(row) {
  const piece = (className, from, to) => {
    const bar = element("b", className);
    Object.assign(bar.style, { left: `${(100 * from) / total}%`, width: `${(100 * (to - from)) / total}%` });
    return bar;
  };
  const track = element("span", "track");
  if (row.ready !== null) track.append(piece("waiting", row.ready, row.end));
  track.append(...(row.spans ?? []).map((span) => piece("", span.start, span.end)));
  return track;
}

class List {
  constructor(box, onSelect, onOpen) {
    Object.assign(this, { box, onSelect, onOpen, rows: [], selected: null, drawn: new Map(), measure: ranFor });
    box.addEventListener("scroll", () => this.draw());
    box.addEventListener("keydown", (event) => this.onKey(event));
    addEventListener("resize", () => this.draw());
  }

  show({ search, only, order }) {
    const measure = ORDERS[order];
    this.rows = run.rows.filter(FILTERS[only]).filter(matcherFor(search));
    if (measure) this.rows.sort((one, other) => (measure(other) ?? -1) - (measure(one) ?? -1));
    this.measure = measure ?? ranFor;
    this.drawn.clear();
    byId("rows").replaceChildren();
    byId("rows").style.height = `${this.rows.length * ROW_HEIGHT}px`;
    this.box.scrollTop = 0;
    this.draw();
  }

  select(row) {
    this.selected = row;
    const [top, { scrollTop, clientHeight }] = [this.rows.indexOf(row) * ROW_HEIGHT, this.box];
    if (top >= 0) this.box.scrollTop = Math.min(top, Math.max(scrollTop, top + ROW_HEIGHT - clientHeight));
    this.draw();
  }

  // A row that stays in sight is kept, or a click could start on one element and end on another.
  draw() {
    const first = Math.floor(this.box.scrollTop / ROW_HEIGHT);
    const last = Math.min(this.rows.length, first + Math.ceil(this.box.clientHeight / ROW_HEIGHT) + 2);
    const selected = this.rows.indexOf(this.selected);
    const wanted = new Set(selected < 0 ? [] : [selected]);
    for (let position = first; position < last; position++) wanted.add(position);
    for (const [position, option] of this.drawn) {
      if (!wanted.has(position) && this.drawn.delete(position)) option.remove();
    }
    let next = null;
    for (const position of [...wanted].sort((one, other) => other - one)) {
      if (!this.drawn.has(position)) this.drawn.set(position, byId("rows").insertBefore(this.optionAt(position), next));
      next = this.drawn.get(position);
      next.setAttribute("aria-selected", position === selected);
    }
    if (selected < 0) this.box.removeAttribute("aria-activedescendant");
    else this.box.setAttribute("aria-activedescendant", `row-${selected}`);
  }

  optionAt(position) {
    const row = this.rows[position];
    const [status, seconds] = [statusOf(row), this.measure(row)];
    const time = seconds === null ? fateOf(row) : (status === "unfinished" ? "≥ " : "") + duration(seconds);
    const option = element("div", `row ${status}`);
    option.append(element("span", "symbol", SYMBOLS[status]), element("span", "label", row.label), trackOf(row), element("span", "time", time));
    Object.assign(option, { id: `row-${position}`, title: `${row.label}: ${status}` });
    option.style.top = `${position * ROW_HEIGHT}px`;
    option.setAttribute("role", "option");
    option.setAttribute("aria-label", [...new Set([row.label, status, time])].join(", "));
    option.setAttribute("aria-posinset", position + 1);
    option.setAttribute("aria-setsize", this.rows.length);
    option.addEventListener("click", () => (this.onSelect(row), this.onOpen()));
    return option;
  }

  onKey(event) {
    const [at, page] = [this.rows.indexOf(this.selected), Math.floor(this.box.clientHeight / ROW_HEIGHT)];
    const target = { ArrowDown: at + 1, ArrowUp: at - 1, PageDown: at + page, PageUp: at - page, Home: 0, End: Infinity, Enter: at }[event.key];
    if (target === undefined || event.altKey || !this.rows.length) return;
    event.preventDefault();
    this.onSelect(this.rows[Math.max(0, Math.min(this.rows.length - 1, target))]);
    if (event.key === "Enter") this.onOpen();
  }
}
