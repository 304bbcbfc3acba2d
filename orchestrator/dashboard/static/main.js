// The loop of every page: ask for what is new, draw, wait.
//
// A page has `poll(route, signal)`, `view(route)`, its `crumbs`, and whether it `isLive`.

import { Refusal } from "./api.js";
import { hideTooltip } from "./charts/tooltip.js";
import { h, render } from "./dom.js";
import { ComparePage } from "./pages/compare.js";
import { ListPage } from "./pages/list.js";
import { RunPage } from "./pages/run.js";
import { Route } from "./route.js";

const PAGES = new Map([
  ["run", RunPage],
  ["compare", ComparePage],
]);
const PAUSE = { live: 1000, settled: 5000 }; // milliseconds between polls

const [crumbs, trouble, main] = ["header nav", "#trouble", "main"].map((selector) =>
  document.querySelector(selector),
);
let route, page, visit;

async function follow() {
  const before = route;
  route = new Route(location.hash);
  if (route.page !== before?.page || `${route.runs}` !== `${before.runs}`) {
    page = new (PAGES.get(route.page) ?? ListPage)(route);
    main.replaceChildren();
    scrollTo(0, 0);
  }
  visit?.abort();
  const { signal } = (visit = new AbortController());
  hideTooltip();
  draw();
  while (!signal.aborted) {
    const error = await page.poll(route, signal).then(
      () => null,
      (error) => error,
    );
    if (signal.aborted) return;
    trouble.textContent = error ? explain(error) : "";
    draw();
    await new Promise((wake) => setTimeout(wake, page.isLive ? PAUSE.live : PAUSE.settled));
    await visible();
  }
}

function draw() {
  document.title = [page.crumbs.at(-1)?.text, "orch"].filter(Boolean).join(" · ");
  const trail = [{ text: "Runs", href: "#/" }, ...page.crumbs];
  render(
    crumbs,
    trail.map(({ text, href }) => h("a", { href }, text)),
  );
  render(main, page.view(route));
}

function explain(error) {
  if (error instanceof Refusal) return error.message;
  reportError(error);
  return "This page has a fault. The browser's console has the details.";
}

async function visible() {
  if (!document.hidden) return;
  await new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));
}

addEventListener("hashchange", follow);
main.addEventListener("zoom", ({ detail: steps }) => (location.hash = route.with({ steps })));
main.addEventListener("input", ({ target }) => {
  page.input(target);
  draw();
});
follow();
