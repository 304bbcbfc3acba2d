// Every run, the newest first until a column is chosen.

import { get } from "../api.js";
import { h } from "../dom.js";
import { hasEnded } from "../feed.js";
import * as format from "../format.js";
import { toComparison } from "../route.js";
import { hasEveryWord } from "../search.js";
import { nameColumn, scoreColumns, stateColumn, timeColumn } from "../views/columns.js";
import { empty, filterBox, metricFilter, notice, progress, status } from "../views/parts.js";
import { table } from "../views/table.js";

export class ListPage {
  crumbs = [];
  #listing = null;

  get isLive() {
    return !this.#listing?.runs.length || this.#listing.runs.some(({ state }) => !hasEnded(state));
  }

  async poll(route, signal) {
    this.#listing = await get("runs", {}, signal);
    if (!this.#listing.problem) route.replace({ tick: this.#ticked(route) });
  }

  view(route) {
    if (!this.#listing) return null;
    const { location, problem, damaged, runs } = this.#listing;
    const shown = withFitsFaults(runs).filter((run) =>
      hasEveryWord(searchText(run), route.get("filter")),
    );
    const total = format.plural(runs.length, "run");
    const about = [shown.length < runs.length ? `${shown.length} of ${total}` : total, location];
    return [
      h(
        "div.title",
        h("h1", "Runs"),
        runs.length > 0 && this.#controls(route),
        h(
          "p.about",
          about.map((each) => h("span", each)),
        ),
      ),
      problem && notice("warning", "The runs can't be listed just now", h("p", problem)),
      damaged.length > 0 &&
        notice(
          "warning",
          `${format.plural(damaged.length, "run")} can't be read`,
          damaged.map((each) => h("p", each)),
        ),
      runs.length ? this.#table(shown, route) : !problem && noRunsYet(location),
    ];
  }

  /** The ticked runs that still exist. */
  #ticked(route) {
    const names = new Set(this.#listing.runs.map(({ name }) => name));
    return route.query.getAll("tick").filter((name) => names.has(name));
  }

  #controls(route) {
    const ticked = this.#ticked(route);
    const canCompare = ticked.length > 1;
    const link = canCompare ? { href: toComparison(ticked) } : { title: "Tick two runs or more" };
    return h(
      "div.controls",
      filterBox(route, "filter", "Filter runs"),
      metricFilter(route),
      h("a.button.primary", link, canCompare ? `Compare ${ticked.length} runs` : "Compare"),
    );
  }

  #table(runs, route) {
    if (!runs.length) return empty("No run matches");
    const ticked = this.#ticked(route);
    const tick = ({ name }) =>
      h("input", {
        type: "checkbox",
        name: "tick",
        value: name,
        checked: ticked.includes(name),
        "aria-label": `Compare ${name}`,
      });
    const columns = [
      { title: "", look: "narrow", cell: (run) => !run.sweep && !run.is_script && tick(run) },
      nameColumn("Run"),
      { ...stateColumn, cell: (run) => [status(run), progressOf(run)] },
      ...scoreColumns(runs, route),
      {
        title: "Faults survived",
        look: "number",
        key: "faults",
        order: "desc",
        value: ({ recoveries }) => recoveries,
        cell: ({ recoveries, faults }) =>
          faults ? `${recoveries} of ${faults}` : h("span.quiet", format.NONE),
      },
      timeColumn,
      {
        title: "Started",
        look: "number quiet",
        key: "started",
        order: "desc",
        value: ({ created }) => created,
        cell: ({ created }) => h("span", { title: format.moment(created) }, format.ago(created)),
      },
    ];
    return table(columns, runs.toReversed(), route);
  }
}

/** A script's faults are those of its fits. */
function withFitsFaults(runs) {
  return runs.map((run) => {
    if (!run.is_script) return run;
    const fits = runs.filter(({ script_id }) => script_id === run.id);
    const total = (field) => fits.reduce((sum, fit) => sum + (fit[field] ?? 0), 0);
    return { ...run, faults: total("faults"), recoveries: total("recoveries") };
  });
}

const searchText = ({ name, id, state, stalled, sweep, is_script }) =>
  [name, id, state, stalled && "stalled", sweep && "sweep", is_script && "script"]
    .filter(Boolean)
    .join(" ");

function progressOf(run) {
  if (!run.steps) return null;
  const { step, steps, left } = run;
  const done = run.sweep ? `${step} of ${steps}` : `${Math.floor((100 * step) / steps)}%`;
  return [
    h("div.progress", progress(run), done),
    left != null && h("small", `${format.duration(left)} left`),
  ];
}

function noRunsYet(location) {
  const folder = `${location.replace(/\/$/, "")}/first`;
  const quoted = /^[\w./:@-]+$/.test(folder) ? folder : `'${folder.replaceAll("'", "'\\''")}'`;
  const command = h("code", `orch submit job.yaml --output ${quoted}`);
  return empty("No runs yet", "Start one with ", command, ", and it appears here.");
}
