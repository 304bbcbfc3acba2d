// What the metrics' names mean to a page.

import { count } from "../format.js";

const FIRST = ["return_mean", "loss"];
const COUNTS = ["env_steps", "episodes"];
const OF_THE_SYSTEM = ["staleness", "staleness_max", "recomputed", "replay_fill", "policy_lag"];
const LAST = ["learning_rate"];

/** A name like "clean/loss" is a `metric` on one evaluation `set`, or on one problem. */
export function splitName(name) {
  const slash = name.lastIndexOf("/");
  return { set: name.slice(0, Math.max(0, slash)), metric: name.slice(slash + 1) };
}

/** Those that say how learning goes, the most telling first. */
export function ofLearning(names) {
  const rank = (name) => {
    const { set, metric } = splitName(name);
    if (LAST.includes(name)) return Infinity;
    const own = FIRST.includes(metric) ? FIRST.indexOf(metric) : FIRST.length;
    return set ? own + FIRST.length + 1 : own;
  };
  return [...new Set(names)]
    .filter((name) => !COUNTS.includes(name) && !OF_THE_SYSTEM.includes(name))
    .sort((a, b) => rank(a) - rank(b));
}

/** The metrics that a run has a score of. `kind` is "train", "eval" or "best". */
export const scoredNames = (run, kind) => ofLearning(Object.keys(run?.scores?.[kind] ?? {}));

/** One such score, as {value, step}; or undefined. */
export function scoreOf(run, kind, name) {
  const scores = run?.scores?.[kind] ?? {};
  return Object.hasOwn(scores, name) ? scores[name] : undefined;
}

/** An RL job counts its environments' steps. */
export const envStepsAt = (step, { lead, steps, units }) =>
  step && lead + Math.floor(step / steps) * units;

/** A step as the pages count it. Only an RL run has a `pace`. */
export const shownStep = (step, pace) => (pace ? envStepsAt(step, pace) : step);

export const stepLabel = (step, pace) =>
  `${pace ? "env step" : "step"} ${count(shownStep(step, pace))}`;

export const atStep = (step, { pace }) => `at ${stepLabel(step, pace)}`;

/** A sweep ranks its trials by their final scores, and a trial may have scored better before. */
export const endOfTrial = ({ trial }) => `end of trial ${trial}`;

/** What a step gets through. */
export function unitOf({ pace, batch_tokens, batch_size }) {
  if (pace) return { name: "env steps", perStep: pace.units / pace.steps };
  if (batch_tokens) return { name: "tokens", perStep: batch_tokens };
  return batch_size ? { name: "rows", perStep: batch_size } : { name: "steps", perStep: 1 };
}
