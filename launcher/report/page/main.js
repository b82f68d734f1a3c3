// Chooses the charts, and keeps them on one axis.

const MOST_COLUMN_CHARTS = 8;

class View {
  constructor(runs) {
    this.runs = runs;
    this.charts = [];
    this.byTime = false;
  }

  positionOf(run, step) {
    return this.byTime ? run.timeAt(step) : step;
  }

  shows(position) {
    return position >= this.range[0] && position <= this.range[1];
  }

  // At most about `count` of [position, label].
  ticks(count) {
    const [from, to] = this.range;
    const least = (to - from) / count;
    const interval = this.byTime
      ? clockInterval(to >= 60 ? Math.max(1, least) : least)
      : roundInterval(Math.max(1, least));
    return multiples(interval, from, to)
      .map((tick) => [tick, this.byTime ? formatSeconds(tick, 7) : formatCount(tick)]);
  }

  // Those in view.
  incidentsOf(runs) {
    return runs
      .filter((run) => run.isShown)
      .flatMap((run) => run.incidents.map((incident) => {
        const isFault = "action" in incident;
        const color = this.runs.length > 1 ? run.color : isFault ? "var(--fault)" : "var(--faint)";
        return { run, incident, isFault, color, position: this.positionOf(run, incident.step) };
      }))
      .filter(({ position }) => this.shows(position));
  }

  // To everything, if `range` is null.
  zoom(range) {
    if (range && range[1] - range[0] < (this.byTime ? 1e-3 : 2)) return;
    this.zoomed = range;
    this.draw();
  }

  setAxis(byTime) {
    this.byTime = byTime;
    byId("by-step").setAttribute("aria-pressed", !byTime);
    byId("by-time").setAttribute("aria-pressed", byTime);
    this.zoom(null);
  }

  draw() {
    const ends = this.runs.filter((run) => run.isShown).map((run) =>
      this.positionOf(run, run.incidents.reduce((last, { step }) => Math.max(last, step), run.lastStep)));
    this.range = this.zoomed ?? [0, Math.max(0, ...ends) || 1];
    byId("unzoom").hidden = !this.zoomed;
    for (const chart of this.charts) chart.node.hidden = !chart.runs.some((run) => run.isShown);
    for (const chart of this.charts) chart.draw();
    byId("incidents").replaceChildren(...incidentTable(this.incidentsOf(this.runs), this.runs.length > 1));
  }

  moveCursor(position, selected) {
    for (const chart of this.charts) chart.drawCursor(position, selected);
  }

  // Beside the pointer, and inside the window.
  showReadout(lines, pointer) {
    const readout = byId("readout");
    readout.replaceChildren(...lines);
    readout.hidden = lines.length === 0;
    if (readout.hidden) return;
    const beside = (at, size, room) => `${Math.max(8, at + 16 + size < room ? at + 16 : at - 16 - size)}px`;
    const { clientWidth, clientHeight } = document.documentElement;
    readout.style.left = beside(pointer.clientX, readout.offsetWidth, clientWidth);
    readout.style.top = beside(pointer.clientY, readout.offsetHeight, clientHeight);
  }
}

function planCharts(runs) {
  const isAlone = runs.length === 1;
  const named = (run, label) => (isAlone ? label : `${run.name} ${label}`);
  const trained = (curve, label) =>
    runs.map((run) => ({ run, label: named(run, label), color: run.color, points: run.curves[curve] }));
  const evaluated = (metric, label, dashed, column) => runs.map((run) => ({
    run, label: named(run, label), color: isAlone && dashed ? colorOf(1) : run.color,
    dashed, dots: true, points: run.evalCurve(metric, column) }));
  const has = (metric) => runs.some((run) => run.evalCurve(metric).length > 0);
  const keys = (solid, dashed) => [
    { label: solid, color: isAlone ? colorOf(0) : "var(--faint)" },
    { label: dashed, color: isAlone ? colorOf(1) : "var(--faint)", dashed: true }];
  // On a linear scale, such a range would flatten most of the curve.
  const spansDecades = (curve) => {
    const points = runs.flatMap((run) => run.curves[curve]).filter((point) => point.mean > 0);
    const means = points.map((point) => point.mean).sort((a, b) => a - b);
    return points.some((point) => point.high > 20 * means[means.length >> 1]);
  };

  const errors = (title, column) => ({
    title, series: [...evaluated("mae", "MAE", false, column), ...evaluated("rmse", "RMSE", true, column)],
    keys: keys("MAE", "RMSE"), isLog: false });
  const columns = [...new Set(runs.flatMap((run) => run.columns.map(({ name }) => name)))];
  const paces = runs.map((run) => {
    const series = run.paceSeries();
    return { title: isAlone ? "Time per rank" : `Time per rank: ${run.name}`, series, keys: series,
             runs: [run], format: formatSeconds, fromZero: true, isLog: false,
             empty: "Recorded once the ranks have worked for a second" };
  });
  return [
    { title: "Loss", series: [...trained("loss", "training"), ...evaluated("loss", "evaluation", true)],
      keys: has("loss") ? keys("training", "evaluation") : [], isLog: spansDecades("loss") },
    has("accuracy") &&
      { title: "Accuracy", series: evaluated("accuracy", "accuracy"), format: formatPercent, ceiling: 1 },
    has("top5") &&
      { title: "Top-5 accuracy", series: evaluated("top5", "top 5"), format: formatPercent, ceiling: 1 },
    has("f1") && { title: "F1", series: evaluated("f1", "F1"), ceiling: 1 },
    has("auc") && { title: "AUC", series: evaluated("auc", "AUC"), ceiling: 1 },
    has("mae") && errors("Error"),
    ...columns.slice(0, MOST_COLUMN_CHARTS).map((column) => errors(`Error in column ${column}`, column)),
    { title: "Throughput, samples/s", series: trained("speed", "samples/s"), fromZero: true },
    ...(isAlone ? paces : []),
    { title: "Gradient norm", series: trained("gradNorm", "norm"), isLog: spansDecades("gradNorm") },
    { title: "Learning rate", series: trained("lr", "rate"), fromZero: true },
    ...(isAlone ? [] : paces.filter((plan) => plan.series.length > 0)),
  ].filter(Boolean).map((plan) => ({ runs, empty: "No steps yet", ...plan }));
}

function main() {
  const data = JSON.parse(byId("data").textContent);
  const runs = data.runs.map((run, index) => new Run(run, index));
  const view = new View(runs);

  const title = runs[0].name + (runs.length > 1 ? ` and ${plural(runs.length - 1, "other run")}` : "");
  document.title = `${title} · Lockstep`;
  byId("title").textContent = title;
  byId("subtitle").textContent = `Lockstep report, written ${formatMoment(data.written)}`;
  fill(byId("warnings"), {}, runs.flatMap((run) => run.warnings).map((text) => html("p", {}, text)));
  byId("summary").append(summaryTable(runs), ...summaryNotes(runs), ...columnTable(runs));
  byId("confusion").append(...runs.filter((run) => run.confusion).map((run) => confusionCard(run, runs.length > 1)));
  byId("job").append(...jobTable(runs));
  byId("job").open = runs.length > 1;

  for (const run of runs.length > 1 ? runs : []) {
    const box = checkbox(true, (isShown) => {
      run.isShown = isShown;
      view.draw();
    });
    box.style.accentColor = run.color;
    byId("runs").append(html("label", { title: run.name }, box, run.name));
  }
  byId("by-step").onclick = () => view.setAxis(false);
  byId("by-time").onclick = () => view.setAxis(true);
  byId("unzoom").onclick = () => view.zoom(null);
  addEventListener("scroll", () => view.showReadout([]));

  view.charts = planCharts(runs).map((plan) => new Chart(view, plan));
  byId("charts").append(...view.charts.map((chart) => chart.node));
  view.setAxis(false);
  new ResizeObserver(() => view.draw()).observe(document.querySelector("nav"));
}

main();
