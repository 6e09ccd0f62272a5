// A layer's histogram at one step, and over time.

import { FULL_WIDTH, frame, stepAxis, widen } from "./chart.js";
import { svg } from "./dom.js";
import { clamp, extent, linearTicks, nearest } from "./numbers.js";
import { ramp } from "./scale.js";

const BINS = 56;

const rangeOf = (histograms) =>
  widen(extent(histograms.flat().flatMap((bucket) => bucket.slice(0, 2))) ?? [0, 1]);

const expertTicks = (range, most) =>
  linearTicks(...range, most)
    .filter(Number.isInteger)
    .map(Math.abs);

/** Each equal bin's share of the values. Stored buckets differ in width, and a spike has none. */
function shares(buckets, [low, high], binCount = BINS) {
  const bins = new Float64Array(binCount);
  const total = buckets.reduce((sum, bucket) => sum + bucket[2], 0);
  for (const [left, right, count] of buckets) {
    const [from, to] = [left, right].map((edge) =>
      clamp(((edge - low) / (high - low)) * binCount, 0, binCount),
    );
    if (!(count > 0 && to >= from)) continue;
    if (to - from < 1e-9) {
      bins[Math.min(binCount - 1, Math.floor(from))] += count / total;
      continue;
    }
    for (let bin = Math.floor(from); bin < to; bin++) {
      bins[bin] += ((count / total) * (Math.min(to, bin + 1) - Math.max(from, bin))) / (to - from);
    }
  }
  return bins;
}

/**
 * `histograms` are {buckets, style}. Heights are square roots, or a ReLU's zeros would flatten the rest.
 * A router's load, which is `byExpert`, has a bar for each expert and plain heights.
 */
export function histogramChart(histograms, byExpert) {
  const xRange = rangeOf(histograms.map(({ buckets }) => buckets));
  const [binCount, power] = byExpert ? [Math.round(xRange[1] - xRange[0]), 1] : [BINS, 2];
  const heights = histograms.map(({ buckets }) =>
    shares(buckets, xRange, binCount).map((share) => share ** (1 / power)),
  );
  const top = Math.max(...heights.flatMap((bins) => [...bins])) || 1;
  const { element, area, y } = frame({
    label: "Histogram",
    width: FULL_WIDTH,
    height: 104,
    xRange,
    xTicks: byExpert ? expertTicks(xRange, 8) : undefined,
    yRange: [0, top],
    yTicks: [0, top / 2, top],
    yFormat: (height) => `${Number((100 * height ** power).toPrecision(2))}%`,
  });
  const binWidth = (area.right - area.left) / binCount;
  heights.forEach((bins, index) => {
    const outline = [...bins].map((height) => `V${y(height).toFixed(1)}h${binWidth.toFixed(3)}`).join("");
    const d = `M${area.left},${area.bottom}${outline}V${area.bottom}`;
    element.append(svg("path", { class: `bars ${histograms[index].style}`, d }));
  });
  return element;
}

/** The axis of values for `historyChart`. It turns logarithmic where a blow-up would flatten the other steps. */
export function historyAxis(histograms, byExpert) {
  const yRange = rangeOf(histograms);
  if (byExpert) {
    const binCount = Math.round(yRange[1] - yRange[0]);
    return { yRange, bend: (value) => value, yTicks: expertTicks(yRange, 5), binCount };
  }
  const reaches = histograms.map((buckets) =>
    Math.max(...buckets.flatMap(([left, right]) => [-left, right])),
  );
  const sizes = Float64Array.from(reaches.filter((reach) => reach > 0 && reach < Infinity)).sort();
  const knee = sizes[sizes.length >> 2] / 2;
  if (!(sizes.at(-1) > 40 * knee)) return { yRange, bend: (value) => value };
  const bend = (value) => Math.asinh(value / knee);
  const gap = (bend(yRange[1]) - bend(yRange[0])) / 6;
  const yTicks = [0];
  for (let power = Math.floor(Math.log10(sizes.at(-1))); 10 ** power > knee; power--) {
    if (yTicks.every((tick) => Math.abs(bend(tick) - bend(10 ** power)) > gap))
      yTicks.push(10 ** power, -(10 ** power));
  }
  return { yRange, bend, yTicks: yTicks.filter((tick) => tick >= yRange[0] && tick <= yRange[1]) };
}

/** Steps across, values up, and colour for how many values fall there. */
export function historyChart({ steps, buckets }, { axis, stops, marker, onPick }) {
  const xRange = widen([steps[0], steps.at(-1)]);
  const options = { label: "Histogram over time", height: 116, xRange, ...axis, onPick };
  const { element, area, markAt } = frame({ ...options, ...stepAxis(steps, FULL_WIDTH) });
  const [width, height] = [area.right - area.left, area.bottom - area.top];

  const { yRange, bend, binCount = BINS } = axis;
  const bent = (histogram) => histogram.map(([left, right, count]) => [bend(left), bend(right), count]);
  const columns = buckets.map((histogram) => shares(bent(histogram), yRange.map(bend), binCount));
  const most = Math.max(...columns.map((bins) => Math.max(...bins)));
  const shades = ramp(stops);
  const image = new ImageData(width, binCount);
  const pixels = new Uint32Array(image.data.buffer);
  for (let x = 0; x < width; x++) {
    const bins = columns[nearest(steps, xRange[0] + ((x + 0.5) / width) * (xRange[1] - xRange[0]))];
    bins.forEach((share, bin) => {
      if (share > 0)
        pixels[(binCount - 1 - bin) * width + x] = shades[Math.round(255 * Math.cbrt(share / most))];
    });
  }
  const canvas = Object.assign(document.createElement("canvas"), { width, height: binCount });
  canvas.getContext("2d").putImageData(image, 0, 0);
  const place = { x: area.left, y: area.top, width, height, preserveAspectRatio: "none" };
  element.append(svg("image", { ...place, href: canvas.toDataURL() }));
  markAt(marker);
  return element;
}
