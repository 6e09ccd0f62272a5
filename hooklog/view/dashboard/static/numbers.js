// Formatting, ticks and searching.

export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

/** Three significant digits at any size: 4.5e-12 must not read as 0. */
export function formatNumber(value) {
  if (Number.isNaN(value)) return "NaN";
  if (!Number.isFinite(value)) return value > 0 ? "inf" : "-inf";
  const rounded = Number(value.toPrecision(3));
  const size = Math.abs(rounded);
  const isPlain = size === 0 || (size >= 1e-3 && size < 1e5);
  return isPlain ? String(rounded) : rounded.toExponential().replace("e+", "e");
}

export function formatValue(value, metric) {
  if (metric.kind === "index" && Number.isInteger(value)) return String(value);
  const isShare = metric.kind === "share" && Number.isFinite(value);
  return isShare ? `${formatNumber(100 * value)}%` : formatNumber(value);
}

export const formatShape = (shape) => (Array.isArray(shape) ? shape.join(" × ") || "scalar" : null);

export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** The least and greatest of the finite values that pass `keep`, or null. */
export function extent(values, keep = () => true) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (!Number.isFinite(value) || !keep(value)) continue;
    if (value < low) low = value;
    if (value > high) high = value;
  }
  return low <= high ? [low, high] : null;
}

export function median(values) {
  return Float64Array.from(values).sort()[values.length >> 1];
}

export function linearTicks(low, high, most) {
  if (!(high > low)) return [low];
  const decade = 10 ** Math.floor(Math.log10((high - low) / most));
  const gap = decade * [1, 2, 5, 10].find((factor) => (high - low) / (factor * decade) <= most);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

export function logTicks(low, high, most) {
  const [from, to] = [Math.log10(low), Math.log10(high)];
  const decades = linearTicks(from, to, most).filter(Number.isInteger);
  if (decades.length > 1) return decades.map((power) => 10 ** power);
  const decade = 10 ** Math.floor(from);
  const round = [1, 3, 10, 30].map((factor) => factor * decade).filter((tick) => tick >= low && tick <= high);
  return round.length > 1 ? round : linearTicks(low, high, most);
}

/** The index of the entry of a rising list that is closest to `target`. */
export function nearest(rising, target) {
  let [low, high] = [0, rising.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (rising[middle] <= target) low = middle;
    else high = middle;
  }
  return target - rising[low] <= rising[high] - target ? low : high;
}
