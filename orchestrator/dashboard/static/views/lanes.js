// From a run's events to the timeline's lanes: one for the run, and one for each actor.

import { headlineOf } from "../failures.js";
import { hasEnded } from "../feed.js";
import { count, duration, moment, plural } from "../format.js";
import { actorName } from "./incidents.js";

const ROLES = ["driver", "worker", "ps", "simulator", "replay", "evaluator"];

/** Turns events, in order, into bars. A lane has at most one that is open. */
export class ActorLanes {
  run = { name: "run", bars: [], marks: [], isFirstOfKind: true };
  regroups = [];
  rollbacks = [];
  #lanes = new Map();
  #open = new Map(); // by lane
  #clock;

  constructor(clock) {
    this.#clock = clock;
  }

  get actors() {
    const lanes = [...this.#lanes.values()];
    lanes.sort((a, b) => ROLES.indexOf(a.role) - ROLES.indexOf(b.role) || a.index - b.index);
    return lanes.map((lane, i) => ({ ...lane, isFirstOfKind: lane.role !== lanes[i - 1]?.role }));
  }

  add(event) {
    const { time, step } = event;
    switch (event.event) {
      case "state":
        this.#enter(event);
        break;
      case "attempt": // actors die with their driver
        for (const lane of this.#lanes.values()) this.#end(lane, time);
        break;
      case "actor": {
        const lane = this.#lane(event);
        const rows = [
          { name: "node", value: event.node },
          { name: "pid", value: event.pid },
        ];
        this.#begin(lane, time, lane.role === "worker" ? "idle" : lane.role, {
          title: lane.name,
          rows,
        });
        break;
      }
      case "fault":
      case "retire":
        if (!event.is_replaced) this.#end(this.#lane(event), time);
        break;
      case "straggler":
        if (event.slowness) this.#lane(event).marks.push(this.#mark(time, "stall", event.text));
        break;
      case "regroup":
        this.#regroup(event);
        break;
      case "rollback":
        this.rollbacks.push(this.#mark(time, "rollback", `Back to step ${count(step)}`));
        break;
      case "stall":
        this.run.marks.push(this.#mark(time, "stall", `No progress past step ${count(step)}`));
    }
  }

  addIncident({ event, look, title, note }) {
    const lane = event.role ? this.#lane(event) : this.run;
    lane.marks.push(this.#mark(event.time, look, title, note));
  }

  endAll(time) {
    for (const lane of [...this.#open.keys()]) this.#end(lane, time);
  }

  #enter({ time, state, reason, idle }) {
    if (hasEnded(state) || idle) this.endAll(time);
    if (!hasEnded(state)) this.#begin(this.run, time, state, { title: state, note: reason });
    if (idle) this.run.marks.push(this.#mark(time, "resumed", `Resumed after ${duration(idle)}`));
    if (state === "failed") {
      this.run.marks.push(this.#mark(time, "fault", "Failed", reason && headlineOf(reason)));
    }
  }

  #regroup({ time, step, workers, members }) {
    const title = `${plural(workers, "worker")} from step ${count(step)}`;
    this.regroups.push({ ...this.#mark(time, "regroup", title), label: `${workers}` });
    for (const [lane, bar] of [...this.#open]) {
      const look = (members?.includes(lane.index) ?? true) ? "worker" : "idle";
      if (lane.role === "worker" && look !== bar.look) this.#begin(lane, time, look, bar.tip);
    }
  }

  #lane({ role, index }) {
    const name = actorName({ role, index });
    if (!this.#lanes.has(name)) this.#lanes.set(name, { name, role, index, bars: [], marks: [] });
    return this.#lanes.get(name);
  }

  #begin(lane, time, look, tip) {
    this.#end(lane, time);
    this.#open.set(lane, { from: this.#clock(time), look, tip });
  }

  #end(lane, time) {
    const bar = this.#open.get(lane);
    if (!this.#open.delete(lane)) return;
    const to = this.#clock(time);
    const rows = [...(bar.tip.rows ?? []), { name: "for", value: duration(to - bar.from) }];
    lane.bars.push({
      ...bar,
      to,
      caption: lane === this.run ? bar.look : null,
      tip: { ...bar.tip, rows },
    });
  }

  #mark(time, look, title, note) {
    return { at: this.#clock(time), look, tip: { title, note, rows: [{ name: moment(time) }] } };
  }
}
