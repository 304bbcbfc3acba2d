// The events that change how a run goes, in the words that the charts and the timeline share.

import { count, setting } from "../format.js";

const OF_AN_AUDIT = /\baudit\b|\bcorrupt\b|no third worker/; // in the reasons that audits give

export const actorName = ({ role, index }) => (role === "driver" ? role : `${role} ${index}`);

/** Each incident has its `event`, a `look`, a `step`, a `title`, and perhaps a `note`. */
export function incidents({ events }) {
  return events.flatMap((event, i) => {
    const kind = kindOf(event);
    if (!kind) return [];
    const isExact = Number.isFinite(event.step);
    const step = isExact ? event.step : estimatedStep(events, i);
    const title = `${kind.what} at ${isExact ? "" : "about "}step ${count(step)}`;
    return { event, step, title, look: kind.look, note: kind.note };
  });
}

function kindOf(event) {
  const { reason } = event;
  const isDeparture = event.event === "fault" || event.event === "retire";
  if (isDeparture && OF_AN_AUDIT.test(reason)) {
    const verdict = event.event === "fault" ? "caught" : "replaced";
    return { look: "audit", what: `An audit ${verdict} ${actorName(event)}`, note: reason };
  }
  switch (event.event) {
    case "fault":
      return { look: "fault", what: `Lost ${actorName(event)}`, note: reason };
    case "retire":
      return reason && { look: "leaving", what: `Retired ${actorName(event)}`, note: reason };
    case "rebalance":
      return { look: "rebalance", what: "Shards moved", note: shardsHeld(event) };
    case "settings":
      return { look: "settings", what: "Settings changed", note: changesOf(event) };
    default:
      return null;
  }
}

/** Older runs don't record a fault's step. The group goes on from it, unless it is rolled back. */
function estimatedStep(events, i) {
  const next = events
    .slice(i)
    .find(({ event }) => ["regroup", "rollback", "attempt"].includes(event));
  const isPrompt = next?.event === "regroup" && next.ran - events[i].ran < 1;
  return isPrompt ? next.step : events[i].last_step;
}

export const changesOf = ({ changes }) =>
  Object.entries(changes)
    .map(([key, change]) => `${key}: ${setting(change?.from)} → ${setting(change?.to)}`)
    .join("\n");

/** The workers, grouped by how many shards they hold. A large group is only counted. */
function shardsHeld({ members, shards }) {
  const sizes = [...new Set(shards)].sort((a, b) => a - b);
  const holders = (size) => {
    const workers = members.filter((_, i) => shards[i] === size);
    if (workers.length === 1) return `worker ${workers[0]} holds ${size}`;
    const who = workers.length > 6 ? `${workers.length} workers` : `workers ${workers.join(", ")}`;
    return `${who} hold ${size} each`;
  };
  return sizes.map(holders).join("; ");
}
