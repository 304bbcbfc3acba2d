// Numbers and times, in words for people.

const NONE = "–";
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });

const orNone = (format) => (value) => (Number.isFinite(value) ? format(value) : NONE);

const digits = (value, most) => {
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e12)) return (+value.toPrecision(most)).toExponential();
  return size >= 10 ** most
    ? count(value)
    : value.toLocaleString("en", { maximumSignificantDigits: most });
};

export const count = orNone((value) => Math.round(value).toLocaleString("en"));
export const number = orNone((value) => digits(value, 4));
export const rough = orNone((value) => digits(value, 3));
export const percent = orNone((share) => `${+(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`);
export const brief = orNone((s) => (s >= 1 ? `${rough(s)} s` : s ? `${rough(1e3 * s)} ms` : "0"));
export const bytes = orNone((n) => (n >= 1e9 ? `${rough(n / 1e9)} GB` : `${rough(n / 1e6)} MB`));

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

export const moment = orNone((time) =>
  new Date(1000 * time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "medium" }),
);

export const ago = orNone((time) => {
  const minutes = Math.floor((Date.now() / 1000 - time) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 1440
    ? `${Math.floor(minutes / 60)} h ago`
    : `${plural(Math.floor(minutes / 1440), "day")} ago`;
});

/** A value from a job file. */
export function setting(value) {
  if (value === undefined) return NONE;
  if (typeof value === "string") return value;
  if (Array.isArray(value)) return `[${value.map(setting).join(", ")}]`;
  return typeof value === "number" && !Number.isInteger(value)
    ? number(value)
    : JSON.stringify(value);
}

/** Of a traceback, the line that says what went wrong. */
export const lastLine = (text) => text.trim().split("\n").at(-1);
