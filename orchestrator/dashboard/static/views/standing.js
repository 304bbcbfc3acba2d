// The top of a run's page: where it stands, and anything that is wrong.

import { h } from "../dom.js";
import { hasEnded } from "../feed.js";
import * as format from "../format.js";
import { envStepsAt, headline, unitOf } from "./metrics.js";
import { badge, notice, progress } from "./parts.js";

export function standing(feed) {
  const { run } = feed;
  const about = [
    run.id !== run.name && run.id,
    `started ${format.moment(run.created)}`,
    run.output,
  ];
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
    notices(run),
    run.steps > 0 &&
      h(
        "dl.tiles",
        progressTile(feed),
        timeTile(run),
        run.sweep ? sweepTiles(feed) : trainingTiles(feed),
      ),
  ];
}

function notices({ state, reason, caveats = [] }) {
  const caveat =
    caveats.length > 0 && notice("warning", "Not reproducible", h("p", caveats.join(" ")));
  if (!reason) return caveat;
  if (state === "unreachable")
    return notice("warning", "This run can't be read just now", h("p", reason));
  if (state !== "failed") return [notice("plain", state, h("p", reason)), caveat];
  const isTraceback = reason.trim().includes("\n");
  return notice(
    "failure",
    isTraceback ? format.lastLine(reason) : "Failed",
    h(isTraceback ? "pre" : "p", reason),
  );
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
  const [done, all] = [run.step, run.steps].map((step) =>
    format.count(pace ? envStepsAt(step, pace) : step),
  );
  return tile(run.sweep ? "Trials" : pace ? "Env step" : "Step", done, `of ${all}`, progress(run));
}

function timeTile({ state, left, ran, until }) {
  if (hasEnded(state))
    return tile("Ran for", format.duration(ran), null, `ended ${format.ago(until)}`);
  return tile("Time left", format.duration(left), null, `${format.duration(ran)} so far`);
}

function trainingTiles({ run, plan, events }) {
  const unit = unitOf(plan);
  const [name, value] = headline(run.metrics)[0] ?? [];
  const faults = events.filter(({ event }) => event === "fault");
  const last = faults.at(-1);
  const stragglers = (run.stragglers ?? [])
    .map(({ index, slowness }) => `worker ${index} is ${slowness}× as slow`)
    .join(", ");
  const at = (step) =>
    plan.pace
      ? `at env step ${format.count(envStepsAt(step, plan.pace))}`
      : `at step ${format.count(step)}`;
  return [
    tile(
      "Throughput",
      format.rough(run.pace && run.pace * unit.perStep),
      `${unit.name}/s`,
      `${format.rough(run.pace)} optimizer steps/s`,
    ),
    run.best
      ? tile(`Best ${run.best.metric}`, format.number(run.best.value), null, at(run.best.step))
      : tile(
          name ?? "loss",
          format.number(value),
          null,
          Object.keys(run.metrics.eval).length ? "at the last evaluation" : "in training",
        ),
    tile(
      "Workers",
      format.count(run.workers),
      null,
      stragglers || (run.peak_memory > 0 && `${format.bytes(run.peak_memory)} each, at most`),
    ),
    tile(
      "Faults survived",
      format.count(run.recoveries),
      null,
      last ? `last lost: ${last.role} ${last.index}` : "nothing lost",
    ),
  ];
}

function sweepTiles({ run }) {
  const best = run.trials.find(({ state }) => state === "succeeded");
  const those = (state) => format.count(run.trials.filter((trial) => trial.state === state).length);
  return [
    tile(`Best ${run.sweep}`, format.number(best?.value), null, best && `trial ${best.trial}`),
    tile("Succeeded", those("succeeded")),
    tile("Pruned", those("pruned")),
    tile("Failed", those("failed")),
  ];
}
