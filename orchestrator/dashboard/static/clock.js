// A run's own time. It stands still while the run does, or a week's pause would fill a chart.

/** A function from Unix time to the seconds that the run had been going by then. */
export function clockOf(feed) {
  const pauses = feed.events
    .filter(({ idle }) => idle)
    .map(({ time, idle }) => [time - idle, time]);
  const began = feed.events[0]?.time ?? 0;
  return (time) =>
    pauses.reduce((own, [from, to]) => own - Math.max(0, Math.min(time, to) - from), time - began);
}
