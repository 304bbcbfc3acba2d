// Several runs on the same charts, with the settings in which they differ.

import { unlessRefused } from "../api.js";
import { colourOf, swatch } from "../charts/swatch.js";
import { h } from "../dom.js";
import { Feed } from "../feed.js";
import * as format from "../format.js";
import { JobFile } from "../jobfile.js";
import { nameColumn, scoreColumns, stateColumn, stepColumn, timeColumn } from "../views/columns.js";
import { overlays } from "../views/overlays.js";
import { heading } from "../views/parts.js";
import { table } from "../views/table.js";

export class ComparePage {
  crumbs = [{ text: "Comparison" }];
  #entries;

  constructor(route) {
    this.#entries = route.runs.map((name, i) => {
      const feed = new Feed(name);
      return { name, feed, job: new JobFile(feed), colour: colourOf(i) };
    });
  }

  get isLive() {
    return this.#entries.some(({ feed }) => feed.isLive);
  }

  /** A run that can't be read says so in its row, and the others go on. */
  async poll(route, signal) {
    const one = async ({ feed, job }) => {
      await feed.poll(route, signal);
      // A run that is out of reach would hold up the rest.
      if (!["loading", "unreachable"].includes(feed.run.state)) await job.poll(signal);
    };
    await Promise.all(this.#entries.map((entry) => unlessRefused(one(entry))));
  }

  view(route) {
    const runs = this.#entries.map(summaryOf);
    const columns = [
      nameColumn("Run"),
      stateColumn,
      ...scoreColumns(runs, route),
      stepColumn,
      timeColumn,
    ];
    return [
      h("div.title", h("h1", "Comparison")),
      table(columns, runs, route),
      overlays(this.#entries, route),
      differences(this.#entries.filter(({ job }) => job.settings)),
    ];
  }
}

function summaryOf({ name, colour, feed: { run, problem } }) {
  const unreachable = problem && {
    state: "unreachable",
    reason: problem,
    left: null,
    stalled: null,
  };
  return { state: "loading", ...run, ...unreachable, name, colour };
}

function differences(entries) {
  const changesOf = ({ feed }, key) =>
    feed.eventsOf("settings").filter(({ changes }) => Object.hasOwn(changes, key));
  const differs = (key) =>
    new Set(entries.map(({ job }) => JSON.stringify(job.settings[key]))).size > 1 ||
    entries.some((entry) => changesOf(entry, key).length);
  const keys = [...new Set(entries.flatMap(({ job }) => Object.keys(job.settings)))].filter(
    differs,
  );
  const earlier = (key, { step, changes }) =>
    h("small", `${format.setting(changes[key]?.from)} until step ${format.count(step)}`);
  const column = (entry) => ({
    title: h("span.name", swatch(entry.colour), entry.name),
    look: "setting",
    cell: (key) => [
      format.setting(entry.job.settings[key]),
      changesOf(entry, key).map((event) => [" ", earlier(key, event)]),
    ],
  });
  const columns = [
    { title: "Setting", look: "subject quiet", cell: (key) => key },
    ...entries.map(column),
  ];
  return keys.length > 0 && [heading("Settings that differ"), table(columns, keys)];
}
