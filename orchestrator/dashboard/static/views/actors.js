// The timeline of a run: every actor's life, with the faults, regroups and checkpoints.

import { timeline } from "../charts/timeline.js";
import { clockOf } from "../clock.js";
import { h } from "../dom.js";
import { count, moment, plural } from "../format.js";
import { incidents } from "./incidents.js";
import { ActorLanes } from "./lanes.js";
import { card, legend } from "./parts.js";

const MOST_LANES = 10; // with more actors, each crowded role is folded into one lane
const CROWDED = 3; // actors of one role
const KEY = {
  "warming up or spare": "idle",
  recovering: "recovering",
  regroup: "regroup",
  fault: "fault",
  audit: "audit",
  notice: "leaving",
  "slow or stalled": "stall",
  "shards moved": "rebalance",
  rollback: "rollback",
  resumed: "resumed",
  "settings changed": "settings",
  checkpoint: "checkpoint",
  best: "best",
};

export function actors(feed, route) {
  const clock = clockOf(feed);
  const lives = new ActorLanes(clock);
  for (const event of feed.events) lives.add(event);
  for (const incident of incidents(feed)) lives.addIncident(incident);
  lives.endAll(feed.run.until);

  const all = lives.actors;
  const canFold = all.length > MOST_LANES;
  const isFolded = canFold && !route.get("lanes");
  const lanes = [
    lives.run,
    ...(isFolded ? folded(all) : all),
    checkpointLane(feed, clock, lives.rollbacks),
  ];
  const drawn = [...lives.regroups, ...lanes.flatMap(({ bars, marks }) => [...bars, ...marks])];
  const looks = new Set(drawn.map(({ look }) => look));
  const key = Object.entries(KEY)
    .filter(([, look]) => looks.has(look))
    .map(([name, colour]) => ({ name, colour }));
  const fold = h(
    "a.link",
    { href: route.with({ lanes: isFolded ? "all" : null }) },
    isFolded ? `Show all ${all.length} lanes` : "Fold the lanes",
  );
  return card(
    { title: "Timeline", aside: [canFold && fold, legend(key)] },
    timeline({ title: "Timeline", lanes, lines: lives.regroups, end: clock(feed.run.until) }),
  );
}

function folded(lanes) {
  const roles = [...new Set(lanes.map(({ role }) => role))];
  return roles.flatMap((role) => {
    const own = lanes.filter((lane) => lane.role === role);
    if (own.length < CROWDED) return own;
    const name = role === "ps" ? `${own.length} ps` : plural(own.length, role);
    const bars = own.flatMap((lane) => lane.bars);
    const tip = { title: name, note: "Their lanes are folded into this one." };
    return {
      name,
      bars: ["idle", role].flatMap((look) =>
        union(
          bars.filter((bar) => bar.look === look),
          tip,
        ),
      ),
      marks: own.flatMap((lane) => lane.marks),
      isFirstOfKind: true,
    };
  });
}

function union(bars, tip) {
  const joined = [];
  for (const { from, to, look } of bars.toSorted((a, b) => a.from - b.from)) {
    const last = joined.at(-1);
    if (last && from <= last.to) last.to = Math.max(last.to, to);
    else joined.push({ from, to, look, tip });
  }
  return joined;
}

function checkpointLane({ series, run }, clock, rollbacks) {
  const mark = (look, title, time) => ({
    at: clock(time),
    look,
    tip: { title, rows: [{ name: moment(time) }] },
  });
  const { step, first_step, size, time } = series.checkpoint;
  const title = (i) =>
    size[i] === 1
      ? `Checkpoint of step ${count(step[i])}`
      : `Checkpoints of steps ${count(first_step[i])} to ${count(step[i])}`;
  const written = step.map((_, i) => ({
    ...mark("checkpoint", title(i), time[i]),
    count: size[i],
  }));
  const best = (run.checkpoints ?? [])
    .filter((each) => each.step === run.best?.step && each.time)
    .map((each) => mark("best", `The best checkpoint, of step ${count(each.step)}`, each.time));
  return {
    name: "checkpoints",
    bars: [],
    marks: [...written, ...rollbacks, ...best],
    isFirstOfKind: true,
  };
}
