// The summary, the confusion matrix, the incidents and the job.

const MOST_INCIDENT_ROWS = 300;

// A column is [heading, class, row => content]. One with no content in any row is left out.
function table(columns, rows) {
  const used = columns.filter(([, , cell]) => rows.some((row) => (cell(row) ?? null) !== null));
  return html("table", {},
    html("thead", {}, html("tr", {}, used.map(([heading, kind]) => html("th", { class: kind }, heading)))),
    html("tbody", {}, rows.map((row) =>
      html("tr", {}, used.map(([, kind, cell]) => html("td", { class: kind }, cell(row) ?? "–"))))));
}

const nameOf = (run) => html("span", {}, swatch(run), run.name);
const ifKnown = (value, format) => ((value ?? null) === null ? null : format(value));

function summaryTable(runs) {
  const lastEval = (metric, format) => (run) => ifKnown(run.evals.at(-1)?.[metric], format);
  const percent = (value) => `${(100 * value).toFixed(2)}%`;
  const ranks = (run) => {
    const sizes = run.incidents.filter((incident) => "ranks" in incident).map((group) => group.ranks).sort((a, b) => a - b);
    return sizes.length > 0 ? [...new Set([sizes[0], sizes.at(-1)])].join("–") : null;
  };
  const status = (run) => html("b", { class: /^[a-z]+$/.test(run.status) ? run.status : "" }, run.status);
  return table([
    ["Run", "prose", nameOf],
    ["Status", "", status],
    ["Steps", "number", (run) => formatCount(run.lastStep)],
    ["Ranks", "number", ranks],
    ["Last loss", "number", (run) => ifKnown(run.lastLoss, formatNumber)],
    ["Eval loss", "number", lastEval("loss", formatNumber)],
    ["Accuracy", "number", lastEval("accuracy", percent)],
    ["Top 5", "number", lastEval("top5", percent)],
    ["F1", "number", lastEval("f1", formatNumber)],
    ["AUC", "number", lastEval("auc", formatNumber)],
    ["Majority class", "number", lastEval("majority", percent)],
    ["Classes never predicted", "number", lastEval("neverPredicted", (count) =>
      (count > 0 ? html("span", { class: "fault" }, formatCount(count)) : null))],
    ["MAE", "number", lastEval("mae", formatNumber)],
    ["RMSE", "number", lastEval("rmse", formatNumber)],
    ["Samples/s", "number", (run) => ifKnown(run.meanSpeed, formatNumber)],
    ["Training time", "number", (run) => formatSeconds(run.seconds)],
    ["Faults", "number", (run) => html("span", { class: run.faults.length > 0 ? "fault" : "" }, formatCount(run.faults.length))],
    ["Steps undone", "number", (run) => (run.stepsUndone > 0 ? formatCount(run.stepsUndone) : null)],
  ], runs);
}

// What the last evaluation's figures are of, and why a run ended before its last step.
function summaryNotes(runs) {
  return runs.flatMap(({ name, evals }) => [
    evals.at(-1)?.isOfAverage && `The evaluations of ${name} are of its averaged weights.`,
    evals.at(-1)?.earlyStop && `${name} stopped early: ${evals.at(-1).earlyStop}.`,
  ]).filter(Boolean).map((text) => html("p", { class: "faint" }, text));
}

// The errors in each target column, if there are several.
function columnTable(runs) {
  const rows = runs.flatMap((run) => run.columns.map((column) => ({ run, ...column })));
  if (rows.length === 0) return [];
  return [table([
    ["Run", "prose", ({ run }) => (runs.length > 1 ? nameOf(run) : null)],
    ["Target column", "prose", ({ name }) => name],
    ["MAE", "number", ({ mae }) => ifKnown(mae, formatNumber)],
    ["RMSE", "number", ({ rmse }) => ifKnown(rmse, formatNumber)],
  ], rows)];
}

// A cell's shade is its share of its row.
function confusionCard(run, namesRun) {
  const { step, classes, otherClasses, counts } = run.confusion;
  const names = otherClasses > 0 ? [...classes, `${formatCount(otherClasses)} more`] : classes;
  const heading = (name, scope) => html("th", { scope, title: name }, html("span", {}, name));
  const rows = names.map((name, i) => {
    const row = counts.slice(i * names.length, (i + 1) * names.length);
    const total = row.reduce((sum, count) => sum + count, 0);
    return html("tr", {}, heading(name, "row"), row.map((count, j) => {
      if (count === 0) return html("td", { class: "faint" }, "·");
      const color = i !== j ? "--fault" : i < classes.length ? "--c0" : "--faint";
      const shade = (55 * Math.sqrt(count / total)).toFixed(0);
      return html("td", {
        title: `${formatPercent(count / total, 3)} of ${name} taken for ${names[j]}`,
        style: `background: color-mix(in srgb, var(${color}) ${shade}%, transparent)`,
      }, formatCount(count));
    }));
  });
  return html("section", { class: "card" },
    html("h2", {}, namesRun ? `Confusion matrix: ${run.name}` : "Confusion matrix"),
    html("p", { class: "faint" },
      `The evaluation at step ${formatCount(step)}. Rows are true classes, and columns predicted ones.`,
      otherClasses > 0 && ` These ${classes.length} are the classes that are confused most often.`),
    html("div", { class: "scrolls" }, html("table", {},
      html("thead", {}, html("tr", {}, html("th"), names.map((name) => heading(name, "col")))),
      html("tbody", {}, rows))));
}

// `entries` are from View.incidentsOf.
function incidentTable(entries, namesRuns) {
  if (entries.length === 0) return [html("p", { class: "faint" }, "None in view")];
  // Skipped steps can be thousands, and must not crowd out the rest.
  const isSkip = ({ incident }) => incident.action === "skip";
  const chosen = new Set(entries.toSorted((a, b) => isSkip(a) - isSkip(b)).slice(0, MOST_INCIDENT_ROWS));
  const rest = entries.length - chosen.size;
  return [
    table([
      ["Run", "prose", ({ run }) => (namesRuns ? nameOf(run) : null)],
      ["Step", "number", ({ incident }) => formatCount(incident.step)],
      ["Time", "faint", ({ incident }) => formatMoment(incident.time)],
      ["What", "", ({ incident, isFault }) =>
        html("span", { class: isFault ? "fault" : "" }, `${isFault ? "▼" : "◆"} ${incident.kind}`)],
      ["Action", "", ({ incident }) => incident.action],
      ["Message", "prose", ({ incident }) => incident.message],
    ], entries.filter((entry) => chosen.has(entry))),
    rest > 0 ? html("p", { class: "faint" }, `and ${formatCount(rest)} more; zoom in to see them`) : "",
  ];
}

// For several runs, only the settings that differ.
function jobTable(allRuns) {
  const runs = allRuns.filter((run) => run.job.length > 0);
  const jobs = runs.map((run) => new Map(run.job));
  const compares = runs.length > 1;
  const keys = [...new Set(jobs.flatMap((job) => [...job.keys()]))]
    .filter((key) => !compares || jobs.some((job) => job.get(key) !== jobs[0].get(key)));
  const columns = runs.map((run, i) => [nameOf(run), "prose", (key) => jobs[i].get(key) ?? "–"]);
  return [
    html("summary", {}, compares ? "How the jobs differ" : "The job"),
    keys.length === 0
      ? html("p", { class: "faint" }, compares ? "They are the same" : "It could not be read")
      : html("div", { class: "scrolls" }, table([["Key", "", (key) => key], ...columns], keys)),
  ];
}

