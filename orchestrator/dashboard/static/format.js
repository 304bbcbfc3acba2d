// Numbers and times, in words for people.

export const NONE = "–";
export const NOT_FINITE = "NaN"; // events don't tell NaN from infinity

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });

const WHOLE = new Intl.NumberFormat("en");
const MOMENT = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "medium" });
const SIGNIFICANT = []; // formats, by their number of digits
const MOST_DIGITS = 17; // enough for any two numbers

const orNone = (format) => (value) => (Number.isFinite(value) ? format(value) : NONE);

const digits = (value, most) => {
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e12)) return (+value.toPrecision(most)).toExponential();
  SIGNIFICANT[most] ??= new Intl.NumberFormat("en", { maximumSignificantDigits: most });
  return size >= 10 ** most ? count(value) : SIGNIFICANT[most].format(value);
};

export const count = orNone((value) => WHOLE.format(Math.round(value)));
export const number = orNone((value) => digits(value, 4));
export const rough = orNone((value) => digits(value, 3));
export const percent = orNone((share) => `${+(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`);
export const brief = orNone((s) => (s >= 1 ? `${rough(s)} s` : s ? `${rough(1e3 * s)} ms` : "0"));
export const bytes = orNone((n) => (n >= 1e9 ? `${rough(n / 1e9)} GB` : `${rough(n / 1e6)} MB`));

/** A metric's value, which is null if it is not finite, and undefined if there is none. */
export const score = (value) => (value === null ? NOT_FINITE : number(value));

/** Like `score`, but with as many digits as it takes for those of `values` that differ to show it. */
export function distinctly(values) {
  const different = [...new Set(values.filter(Number.isFinite))];
  const areApart = (most) =>
    new Set(different.map((value) => digits(value, most))).size === different.length;
  let most = 4;
  while (most < MOST_DIGITS && !areApart(most)) most++;
  return (value) => (Number.isFinite(value) ? digits(value, most) : score(value));
}

/** A format for these ticks: short, all alike, and with enough digits to tell them apart. */
export function forTicks(ticks) {
  const areLarge = ticks.some((t) => Math.abs(t) >= 1e4) && ticks.every((t) => Math.abs(t) < 1e15);
  const areRound = ticks.every((t) => Number.isInteger(t) && +t.toPrecision(4) === t);
  return areLarge && areRound ? COMPACT.format : (value) => digits(value, 7);
}

export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

export const duration = orNone((seconds) => {
  const s = Math.round(seconds);
  if (s < 60) return `${s} s`;
  if (s < 3600) return `${Math.floor(s / 60)} min ${s % 60} s`;
  if (s < 86400) return `${Math.floor(s / 3600)} h ${Math.floor(s / 60) % 60} min`;
  return `${Math.floor(s / 86400)} d ${Math.floor(s / 3600) % 24} h`;
});

/** As on a stopwatch: 1:05, or 2:01:05. */
export function stopwatch(seconds) {
  const s = Math.round(seconds);
  const [hours, minutes] = [Math.floor(s / 3600), Math.floor(s / 60) % 60];
  const two = (n) => `${n}`.padStart(2, "0");
  return `${hours ? `${hours}:${two(minutes)}` : minutes}:${two(s % 60)}`;
}

export const moment = orNone((time) => MOMENT.format(1000 * time));

export const ago = orNone((time) => {
  const minutes = Math.floor((Date.now() / 1000 - time) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 1440
    ? `${Math.floor(minutes / 60)} h ago`
    : `${plural(Math.floor(minutes / 1440), "day")} ago`;
});

/** A value from a job file, with all its digits. */
export function setting(value) {
  if (value === undefined) return NONE;
  if (value === null) return "unset";
  if (typeof value === "string") return value;
  if (Array.isArray(value)) return `[${value.map(setting).join(", ")}]`;
  if (value?.constructor === Object) {
    const fields = Object.entries(value).map(([key, each]) => `${key}: ${setting(each)}`);
    return `{${fields.join(", ")}}`;
  }
  const isTiny = typeof value === "number" && value !== 0 && Math.abs(value) < 1e-4;
  return isTiny ? value.toExponential() : JSON.stringify(value);
}

/** A dotted key that may wrap after each dot. */
export const breakable = (key) => key.replaceAll(".", ".\u200b");

export const shortened = (text, most) =>
  text.length > most ? `${text.slice(0, most - 1)}…` : text;
