// The checkpoints that a run has now, the newest first.

import { h } from "../dom.js";
import * as format from "../format.js";
import { envStepsAt, ofLearning } from "./metrics.js";
import { empty, table } from "./parts.js";

export function checkpoints({ run, plan: { pace } }) {
  if (!run.checkpoints?.length) return empty("No checkpoint yet");
  const scored = ofLearning(run.checkpoints.flatMap(({ metrics }) => Object.keys(metrics)));
  const isBest = ({ step }) => step === run.best?.step;
  const columns = [
    {
      title: "Step",
      look: "strong",
      cell: (c) => [format.count(c.step), isBest(c) && h("span.tag.best", "best")],
    },
    pace && { title: "Env step", cell: (c) => format.count(envStepsAt(c.step, pace)) },
    { title: "Written", look: "quiet", cell: (c) => format.moment(c.time) },
    ...scored.map((name) => ({
      title: name,
      look: "number",
      cell: (c) => format.number(c.metrics[name]),
    })),
    { title: "Folder", look: "quiet last", cell: (c) => h("code", c.path) },
  ];
  return [
    table(columns, run.checkpoints.toReversed()),
    run.weights_sha256 &&
      h("p.footnote", "The SHA-256 of the final weights is ", h("code", run.weights_sha256)),
  ];
}
