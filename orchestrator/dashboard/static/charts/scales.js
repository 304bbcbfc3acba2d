// From values to pixels. A scale is a function, with round `ticks` and an `invert`.

const MINUTE = 60;
const HOUR = 3600;
const SPANS = [
  1,
  2,
  5,
  10,
  15,
  30,
  ...[1, 2, 5, 10, 15, 30].map((n) => n * MINUTE),
  ...[1, 2, 3, 6, 12].map((n) => n * HOUR),
];

export function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  return low <= high ? [low, high] : [0, 1];
}

/** `count` is roughly that of the ticks. With `round`, the domain grows to end on ticks. */
export function linear(domain, range, count, { round = false, whole = false } = {}) {
  let [low, high] = widened(domain);
  const step = Math.max(roundStep((high - low) / count), whole ? 1 : 0);
  if (round) [low, high] = [Math.floor(low / step) * step, Math.ceil(high / step) * step];
  return scale([low, high], range, multiples(step, low, high));
}

export function elapsed(domain, range, count) {
  const [low, high] = [domain[0], Math.max(domain[1], domain[0] + 1)];
  const least = (high - low) / count;
  const step = SPANS.find((span) => span >= least) ?? 24 * HOUR * Math.ceil(least / (24 * HOUR));
  return scale([low, high], range, multiples(step, low, high));
}

/** For a domain above zero. */
export function logarithmic([low, high], range, count) {
  const [first, last] = widened([Math.log10(low), Math.log10(high)]);
  const powers = multiples(Math.ceil((last - first) / count), Math.floor(first), Math.ceil(last));
  const leads = last - first < count / 2 ? [1, 2, 5] : [1];
  const ticks = powers
    .flatMap((power) => leads.map((lead) => +`${lead}e${power}`))
    .filter((value) => low <= value && value <= high);
  const inner = scale([first, last], range, []);
  return Object.assign((value) => inner(Math.log10(value)), {
    ticks: ticks.length > 1 ? ticks : linear([low, high], range, count).ticks.filter((t) => t > 0),
  });
}

function scale([low, high], [from, to], ticks) {
  const slope = (to - from) / (high - low);
  const invert = (pixel) => low + (pixel - from) / slope;
  return Object.assign((value) => +(from + (value - low) * slope).toFixed(1), { ticks, invert });
}

function widened([low, high]) {
  if (high - low > 1e-6 * Math.abs(high)) return [low, high];
  return low ? [low - Math.abs(low) / 10, high + Math.abs(high) / 10] : [0, 1];
}

function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((lead) => lead * power >= 0.8 * least);
}

function multiples(step, low, high) {
  const [first, last] = [Math.ceil(low / step - 1e-9), Math.floor(high / step + 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, i) => +((first + i) * step).toPrecision(12));
}
