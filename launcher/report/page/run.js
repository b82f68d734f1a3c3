// One run, as run_data.cc has written it.
//
// A point covers the steps `from` to `to`. It has their `mean`, which counts for `weight` and is
// null if no value was finite, and their `low` and `high` at `lowStep` and `highStep`.

function makePoint(from, to, summary, weight = to - from + 1) {
  const [mean, low, lowStep, high, highStep] =
    Array.isArray(summary) ? summary : [summary, summary, from, summary, from];
  return { from, to, weight, mean, low, lowStep, high, highStep };
}

function mergePoints(a, b) {
  const range = { from: a.from, to: b.to };
  if (a.mean === null || b.mean === null) return { ...(a.mean === null ? b : a), ...range };
  const weight = a.weight + b.weight;
  const { low, lowStep } = b.low < a.low ? b : a;
  const { high, highStep, note } = b.high > a.high ? b : a;
  const mean = a.mean + ((b.mean - a.mean) * b.weight) / (weight || 1);
  return { ...range, weight, mean, low, lowStep, high, highStep, note };
}

class Run {
  constructor(data, index) {
    Object.assign(this, data);
    this.color = colorOf(index);
    this.isShown = true;
    this.ends = [];  // The training time at the end of each bin.
    this.seconds = 0;
    this.curves = { loss: [], speed: [], gradNorm: [], lr: [] };
    for (const [from, to, seconds, loss, speed, gradNorm, lr] of this.bins) {
      this.ends.push((this.seconds += seconds));
      this.curves.loss.push(makePoint(from, to, loss));
      this.curves.speed.push(makePoint(from, to, speed, seconds));
      this.curves.gradNorm.push(makePoint(from, to, gradNorm));
      this.curves.lr.push(makePoint(from, to, lr));
    }
    this.lastStep = this.bins.at(-1)?.[1] ?? 0;
    this.faults = this.incidents.filter((incident) => "action" in incident);
  }

  // The training time at the end of that step.
  timeAt(step) {
    if (step >= this.lastStep) return this.seconds;
    let [bin, after] = [0, this.bins.length - 1];
    while (bin < after) {
      const middle = (bin + after) >> 1;
      if (this.bins[middle][1] < step) bin = middle + 1;
      else after = middle;
    }
    const [from, to, seconds] = this.bins[bin];
    return this.ends[bin] - seconds * Math.min(1, (to - step) / (to - from + 1));
  }

  get meanSpeed() {
    return this.curves.speed.length > 0 ? this.curves.speed.reduce(mergePoints).mean : null;
  }

  // Of all targets, or of the target column with the name `column`.
  evalCurve(metric, column) {
    return this.evals.flatMap((entry) => {
      const figures = column === undefined ? entry : entry.columns?.find(({ name }) => name === column);
      return figures && metric in figures ? [makePoint(entry.step, entry.step, figures[metric])] : [];
    });
  }

  // The last evaluation's target columns.
  get columns() {
    return this.evals.at(-1)?.columns ?? [];
  }

  // A line for each rank; for a large group, the fastest, the median and the slowest.
  paceSeries() {
    const byRank = [];
    const spread = ["fastest", "median", "slowest"].map((label) => ({ label, points: [] }));
    const whole = { label: "whole step", color: "var(--faint)", dashed: true, points: [] };
    const ranks = this.paces.reduce((most, pace) => Math.max(most, pace.at(-1).length), 0);
    for (let rank = 0; rank < ranks; ++rank) byRank.push({ label: `rank ${rank}`, points: [] });
    for (const [from, to, fastest, median, slowest, slowestRank, work] of this.paces) {
      byRank.forEach(({ points }, rank) => points.push(makePoint(from, to, work[rank] ?? null)));
      [fastest, median, slowest].forEach((seconds, i) =>
        spread[i].points.push(makePoint(from, to, work.length === 0 ? seconds : null)));
      spread[2].points.at(-1).note = `rank ${slowestRank}`;
      const seconds = this.timeAt(to) - this.timeAt(from - 1);
      whole.points.push(makePoint(from, to, seconds / (to - from + 1)));
    }
    return [...byRank, ...spread, whole]
      .filter(({ points }) => points.some((point) => point.mean !== null))
      .map((series, i) => ({ run: this, color: colorOf(i), ...series }));
  }
}

