// The settings in which runs differ, or which `orch resume --set` has changed.

import { swatch } from "../charts/swatch.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { heading } from "./parts.js";
import { table } from "./table.js";

/** Each entry has a `name`, a `colour`, a `feed` and a `job`. */
export function differences(entries) {
  const changedKeys = entries
    .flatMap(({ feed }) => feed.eventsOf("settings"))
    .flatMap(({ changes }) => Object.keys(changes));
  const runs = entries.map((entry) => ({ ...entry, settings: settingsNow(entry, changedKeys) }));
  const differs = (key) =>
    changedKeys.includes(key) ||
    new Set(runs.map(({ settings }) => JSON.stringify(settings.get(key)))).size > 1;
  const keys = [...new Set(runs.flatMap(({ settings }) => [...settings.keys()]))].filter(differs);

  const earlier = (key, { step, changes }) =>
    h("small", `${format.setting(changes[key]?.from)} until step ${format.count(step)}`);
  const column = ({ name, colour, feed, settings }) => ({
    title: h("span.name", swatch(colour), name),
    look: "setting",
    cell: (key) => [
      format.setting(settings.get(key)),
      feed
        .eventsOf("settings")
        .filter(({ changes }) => Object.hasOwn(changes, key))
        .map((event) => [" ", earlier(key, event)]),
    ],
  });
  const columns = [
    { title: "Setting", look: "subject quiet", cell: (key) => key },
    ...runs.map(column),
  ];
  return keys.length > 0 && [heading("Settings that differ"), table(columns, keys)];
}

/** job.yaml keeps the rate and the schedule that the run began with, so the events overrule it.
 * A section that any run has changed whole, such as `train.schedule`, becomes one setting. */
function settingsNow({ job, feed }, changedKeys) {
  const settings = new Map();
  for (const [key, value] of Object.entries(job.settings)) {
    const section = changedKeys.find((changed) => key.startsWith(`${changed}.`));
    if (section) {
      const field = key.slice(section.length + 1);
      settings.set(section, { ...settings.get(section), [field]: value });
    } else {
      settings.set(key, value);
    }
  }
  for (const { changes } of feed.eventsOf("settings")) {
    for (const [key, change] of Object.entries(changes)) settings.set(key, change?.to);
  }
  return settings;
}
