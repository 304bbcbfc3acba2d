// What the metrics' names mean to a page.

const FIRST = ["return_mean", "loss"];
const COUNTS = ["env_steps", "episodes"];
const OF_THE_SYSTEM = ["staleness", "staleness_max", "recomputed", "replay_fill", "policy_lag"];
const LAST = ["learning_rate"];

/** Those that say how learning goes, the most telling first. */
export function ofLearning(names) {
  const rank = (name) =>
    FIRST.includes(name)
      ? FIRST.indexOf(name)
      : FIRST.length + (LAST.includes(name) || name.includes("/"));
  return [...new Set(names)]
    .filter((name) => !COUNTS.includes(name) && !OF_THE_SYSTEM.includes(name))
    .sort((a, b) => rank(a) - rank(b));
}

/** A run's latest scores as [name, value]; or until it has any, its training metrics. */
export function headline(metrics) {
  const values = Object.keys(metrics?.eval ?? {}).length ? metrics.eval : (metrics?.train ?? {});
  const names = Object.keys(values).filter((name) => !Array.isArray(values[name]));
  return ofLearning(names).map((name) => [name, values[name]]);
}

/** An RL job counts its environments' steps. */
export const envStepsAt = (step, { lead, steps, units }) =>
  step && lead + Math.floor(step / steps) * units;

/** What a step gets through. */
export function unitOf({ pace, batch_tokens, batch_size }) {
  if (pace) return { name: "env steps", perStep: pace.units / pace.steps };
  if (batch_tokens) return { name: "tokens", perStep: batch_tokens };
  return batch_size ? { name: "rows", perStep: batch_size } : { name: "steps", perStep: 1 };
}
