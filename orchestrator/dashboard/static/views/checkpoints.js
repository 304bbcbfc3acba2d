// The checkpoints that a run has now, the newest first.

import { h } from "../dom.js";
import * as format from "../format.js";
import { envStepsAt, ofLearning, scoreOf } from "./metrics.js";
import { empty } from "./parts.js";
import { table } from "./table.js";

export function checkpoints({ run, plan: { pace } }, route) {
  if (!run.checkpoints?.length) return empty("No checkpoint yet");
  const scored = ofLearning(run.checkpoints.flatMap(({ metrics }) => Object.keys(metrics)));
  const isBest = ({ step }) => step === run.best?.step;
  const columns = [
    {
      title: "Step",
      look: "strong",
      key: "step",
      value: (c) => c.step,
      cell: (c) => [format.count(c.step), isBest(c) && h("span.tag.best", "best")],
    },
    pace && { title: "Env step", cell: (c) => format.count(envStepsAt(c.step, pace)) },
    ...scored.map((name) => ({
      title: name,
      subtitle: "eval",
      look: "number",
      key: `eval:${name}`,
      order: scoreOf(run, "best", name)?.mode === "max" ? "desc" : "asc",
      value: (c) => c.metrics[name],
      cell: (c) => format.score(c.metrics[name]),
    })),
    { title: "Written", look: "quiet", cell: (c) => format.moment(c.time) },
    { title: "Folder", look: "quiet last", cell: (c) => h("code", c.path) },
  ];
  return [
    table(columns, run.checkpoints.toReversed(), route),
    run.weights_sha256 &&
      h("p.footnote", "The SHA-256 of the final weights is ", h("code", run.weights_sha256)),
  ];
}
