// The lanes. They are drawn on a canvas, so the number of jobs hardly matters.

const AXIS_HEIGHT = 20;
const MARGIN = 5;
const DRAG_PIXELS = 4;
// In milliseconds.
const TICKS = [1, 2, 5, 10, 20, 50, 100, 200, 500]
  .concat([1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400].map((seconds) => seconds * 1000));

class Chart {
  constructor(canvas, onSelect) {
    this.canvas = canvas;
    this.view = { from: 0, to: total };
    this.selected = null;
    this.bars = run.rows.flatMap((row) =>
      (row.spans ?? []).map((span, at) => ({ ...span, row, status: at < row.retries.length ? "superseded" : statusOf(row) })),
    );
    // Trouble is drawn last, so that no neighbour hides it.
    const rank = (bar) => (bar.status !== "completed") + (bar.status === "failed");
    this.bars.sort((one, other) => rank(one) - rank(other));
    this.listen(onSelect);
  }

  get span() {
    return this.view.to - this.view.from;
  }

  get laneHeight() {
    return Math.min(22, Math.min(280, innerHeight / 4) / Math.max(run.lanes, 1));
  }

  select(row) {
    this.selected = row;
    this.draw();
  }

  draw() {
    const { canvas } = this;
    const height = AXIS_HEIGHT + this.laneHeight * Math.max(run.lanes, 1) + MARGIN;
    canvas.style.height = `${height}px`;
    this.width = canvas.clientWidth;
    canvas.width = this.width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const styles = getComputedStyle(document.documentElement);
    const palette = {};
    this.colour = (name) => (palette[name] ??= styles.getPropertyValue(`--${name}`));
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
    this.drawAxis(pen, height);
    const visible = this.bars.filter((bar) => bar.end >= this.view.from && bar.start <= this.view.to);
    for (const bar of visible) this.drawBar(pen, bar);
    // Around the bar and clear of it, so that even a thin one keeps its colour.
    Object.assign(pen, { strokeStyle: this.colour("text"), lineWidth: 1.5 });
    for (const bar of visible.filter(({ row }) => row === this.selected)) {
      const [left, top, length, thickness] = this.boxOf(bar);
      pen.strokeRect(left - 3, top - 3, length + 6, thickness + 6);
    }
  }

  drawAxis(pen, height) {
    const tick = TICKS.find((one) => one >= (this.span * 1000 * 110) / this.width) ?? TICKS.at(-1);
    for (let at = Math.ceil((this.view.from * 1000) / tick) * tick; at <= this.view.to * 1000; at += tick) {
      pen.fillStyle = this.colour("line");
      pen.fillRect(this.x(at / 1000), 0, 1, height);
      pen.fillStyle = this.colour("quiet");
      pen.fillText(moment(at), this.x(at / 1000) + 4, 8);
    }
  }

  drawBar(pen, bar) {
    const [left, top, length, thickness] = this.boxOf(bar);
    pen.fillStyle = this.colour(bar.status);
    pen.fillRect(left, top, length, thickness);
    if (critical.has(bar.row.key) && thickness > 8) {
      pen.fillStyle = this.colour("accent");
      pen.fillRect(left, top + thickness, length, 2);
    }
    if (thickness < 12 || length < 14) return;
    const [start, symbol] = [Math.max(left, 0) + 3, SYMBOLS[bar.status]];
    const { label, key } = bar.row;
    const texts = [label, label.slice(key.length + 2, -1) || key, key, ""].map((one) => `${symbol} ${one}`.trim());
    const text = texts.find((one) => pen.measureText(one).width < left + length - start - 2);
    pen.fillStyle = this.colour("page");
    pen.fillText(text ?? "", start, top + thickness / 2 + 0.5);
  }

  x(seconds) {
    return MARGIN + ((seconds - this.view.from) / this.span) * (this.width - 2 * MARGIN);
  }

  timeAt(pixel) {
    return this.view.from + ((pixel - MARGIN) / (this.width - 2 * MARGIN)) * this.span;
  }

  boxOf(bar) {
    const [left, height] = [this.x(bar.start), this.laneHeight];
    const length = Math.max(bar.status === "completed" ? 0.6 : 3, this.x(bar.end) - left - 1);
    return [left, AXIS_HEIGHT + bar.lane * height, length, height > 8 ? height - 4 : height];
  }

  rowAt({ offsetX, offsetY }) {
    const lane = Math.floor((offsetY - AXIS_HEIGHT) / this.laneHeight);
    const within = (slack) => (bar) => this.x(bar.start) - slack <= offsetX && offsetX <= this.x(bar.end) + slack;
    const near = this.bars.filter((bar) => bar.lane === lane).filter(within(3));
    return (near.find((bar) => bar.status === "failed") ?? near.find(within(0)) ?? near[0])?.row;
  }

  look(from, span) {
    span = Math.min(total, Math.max(span, 0.005));
    from = Math.min(total - span, Math.max(0, from));
    this.view = { from, to: from + span };
    this.draw();
  }

  zoom(at, factor) {
    factor = Math.max(factor, 0.005 / this.span);
    this.look(at - (at - this.view.from) * factor, this.span * factor);
  }

  listen(onSelect) {
    const { canvas } = this;
    let press = null;
    canvas.addEventListener("pointerdown", (event) => {
      press = { x: event.clientX, from: this.view.from, isDrag: false };
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => {
      if (!press) canvas.title = this.rowAt(event)?.label ?? "";
      else if ((press.isDrag ||= Math.abs(event.clientX - press.x) > DRAG_PIXELS)) {
        this.look(press.from - ((event.clientX - press.x) / this.width) * this.span, this.span);
      }
    });
    canvas.addEventListener("pointerup", (event) => {
      const row = press && !press.isDrag && this.rowAt(event);
      if (row) onSelect(row);
      press = null;
    });
    canvas.addEventListener("pointercancel", () => (press = null));
    canvas.addEventListener("dblclick", () => this.look(0, total));
    canvas.addEventListener("wheel", (event) => {
      // With nothing left to zoom out, the wheel scrolls the page.
      if (event.deltaY > 0 && this.span >= total) return;
      event.preventDefault();
      this.zoom(this.timeAt(event.offsetX), Math.exp(event.deltaY / 400));
    });
    canvas.addEventListener("keydown", (event) => {
      const middle = this.view.from + this.span / 2;
      const action = {
        "+": () => this.zoom(middle, 0.5),
        "=": () => this.zoom(middle, 0.5),
        "-": () => this.zoom(middle, 2),
        0: () => this.look(0, total),
        ArrowLeft: () => this.look(this.view.from - this.span / 5, this.span),
        ArrowRight: () => this.look(this.view.from + this.span / 5, this.span),
      }[event.key];
      if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      action();
    });
    addEventListener("resize", () => this.draw());
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
  }
}
