// The top of a run's page: where it stands, and anything that is wrong.

import { h } from "../dom.js";
import { hasEnded } from "../feed.js";
import * as format from "../format.js";
import { toRun } from "../route.js";
import { actorName } from "./incidents.js";
import { atStep, endOfTrial, scoreOf, scoredNames, shownStep, unitOf } from "./metrics.js";
import { notices } from "./notices.js";
import { badge, progress } from "./parts.js";

export function standing(feed) {
  const { run } = feed;
  const about = [
    run.id !== run.name && run.id,
    run.script && ["a fit of ", h("a.link", { href: toRun(run.script) }, run.script)],
    `started ${format.moment(run.created)}`,
    run.output,
  ];
  const tiles = tilesOf(feed);
  return [
    h(
      "div.title",
      h("h1", run.name),
      badge(run.state),
      h(
        "p.about",
        about.map((each) => each && h("span", each)),
      ),
    ),
    notices(feed),
    tiles && h("dl.tiles", tiles),
  ];
}

function tilesOf(feed) {
  const { run } = feed;
  if (run.fits) return scriptTiles(run);
  if (!run.steps) return null;
  return [progressTile(feed), timeTile(run), run.sweep ? sweepTiles(run) : trainingTiles(feed)];
}

const tile = (name, value, unit, detail) =>
  h(
    "div.tile",
    { "data-tile": name },
    h("dt", name),
    h("dd.value", value, unit && h("small", unit)),
    h("dd.detail", detail),
  );

function progressTile({ run, plan: { pace } }) {
  const [done, all] = [run.step, run.steps].map((step) => format.count(shownStep(step, pace)));
  return tile(run.sweep ? "Trials" : pace ? "Env step" : "Step", done, `of ${all}`, progress(run));
}

function timeTile({ state, left, ran, until }) {
  if (hasEnded(state))
    return tile("Ran for", format.duration(ran), null, `ended ${format.ago(until)}`);
  return tile("Time left", format.duration(left), null, `${format.duration(ran)} so far`);
}

function trainingTiles(feed) {
  const last = feed.eventsOf("fault").at(-1);
  return [
    throughputTile(feed),
    scoreTile(feed),
    workersTile(feed.run),
    faultsTile(feed.run, last && `last lost: ${actorName(last)}`),
    auditsTile(feed),
  ];
}

function throughputTile({ run, plan }) {
  const unit = unitOf(plan);
  const isOver = hasEnded(run.state);
  const isRl = Boolean(plan.pace);
  const stepsPerSecond = isOver || run.state === "running" ? run.pace : null;
  const steps = isRl ? "optimizer steps" : "steps";
  const detail = stepsPerSecond
    ? `${format.rough(stepsPerSecond)} ${steps}/s, ${isOver ? "mean at the end" : "recent mean"}`
    : run.stalled && "no progress";
  const unitsPerSecond = stepsPerSecond && stepsPerSecond * unit.perStep;
  return tile("Throughput", format.rough(unitsPerSecond), `${unit.name}/s`, detail);
}

function scoreTile({ run, plan }) {
  if (run.best) {
    const { metric, value, step } = run.best;
    return tile(`Best eval ${metric}`, format.score(value), null, atStep(step, plan));
  }
  const split = scoredNames(run, "eval").length ? "eval" : "train";
  const [name = "loss"] = scoredNames(run, split);
  const last = scoreOf(run, split, name);
  return tile(
    `Last ${split} ${name}`,
    format.score(last?.value),
    null,
    last && atStep(last.step, plan),
  );
}

function workersTile({ state, workers, stragglers = [], peak_memory }) {
  const slow =
    stragglers.length > 2
      ? `${stragglers.length} are stragglers`
      : stragglers
          .map(({ index, slowness }) => `worker ${index} is ${slowness}× as slow`)
          .join(", ");
  const memory = peak_memory > 0 && `${format.bytes(peak_memory)} each, at most`;
  const when = state !== "running" && workers > 0 && "when it last ran";
  return tile("Workers", format.count(workers), when, slow || memory);
}

function faultsTile({ recoveries, faults }, detail) {
  const outOf = faults > recoveries && `of ${format.count(faults)}`;
  return tile("Faults survived", format.count(recoveries), outOf, faults ? detail : "nothing lost");
}

/** Audits are recorded at the end of each stretch of steps, which a fault may cut short. */
function auditsTile({ run: { audits, faults, state }, plan }) {
  if (!audits) return null;
  const isComplete = !faults && hasEnded(state) && state !== "failed";
  const last = `last ${isComplete ? "" : "recorded "}${atStep(audits.last_step, plan)}`;
  return tile("Audits passed", format.count(audits.passed), !isComplete && "or more", last);
}

function sweepTiles({ trials, sweep }) {
  const best = trials.find(({ state }) => state === "succeeded");
  const those = (state) => format.count(trials.filter((trial) => trial.state === state).length);
  return [
    tile(`Best eval ${sweep}`, format.number(best?.value), null, best && endOfTrial(best)),
    tile("Succeeded", those("succeeded")),
    tile("Pruned", those("pruned")),
    tile("Failed", those("failed")),
  ];
}

function scriptTiles({ fits, ran }) {
  const total = (field) => fits.reduce((sum, fit) => sum + (fit[field] ?? 0), 0);
  const done = fits.filter(({ state }) => state === "succeeded").length;
  return [
    tile("Fits", format.count(done), `of ${format.count(fits.length)}`, "have succeeded"),
    tile("Steps", format.count(total("step")), null, "in all fits"),
    tile("Ran for", format.duration(ran), null, `${format.duration(total("ran"))} of it in fits`),
    faultsTile({ recoveries: total("recoveries"), faults: total("faults") }, "in all fits"),
  ];
}
