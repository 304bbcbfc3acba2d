// The loop of every page: ask for what is new, draw, wait.
//
// A page has `poll(route, signal)`, `view(route)`, its `crumbs`, and whether it `isLive`.

import { Refusal } from "./api.js";
import { releaseFigure } from "./charts/figure.js";
import { h, render } from "./dom.js";
import { moment } from "./format.js";
import { ComparePage } from "./pages/compare.js";
import { ListPage } from "./pages/list.js";
import { RunPage } from "./pages/run.js";
import { NO_ZOOM, Route } from "./route.js";
import { ScrollMemory } from "./scroll.js";

const PAGES = new Map([
  ["run", RunPage],
  ["compare", ComparePage],
]);
const PAUSE = { live: 1000, settled: 5000 }; // milliseconds between polls

const [crumbs, trouble, main] = ["header nav", "#trouble", "main"].map((selector) =>
  document.querySelector(selector),
);
const scroll = new ScrollMemory();
let route, page, visit;
let listRoute = new Route("#/"); // the list as it was last seen, with its filter and its ticks
let answeredAt = null; // when the page last had an answer, in Unix seconds

async function follow() {
  open(new Route(location.hash));
  visit?.abort();
  visit = new AbortController();
  const { signal } = visit;
  draw();
  while (!signal.aborted) {
    const error = await page.poll(route, signal).then(
      () => null,
      (error) => error,
    );
    if (signal.aborted) return;
    if (!error) answeredAt = Date.now() / 1000;
    trouble.textContent = error ? explain(error) : "";
    draw();
    scroll.restore();
    await new Promise((wake) => setTimeout(wake, page.isLive ? PAUSE.live : PAUSE.settled));
    await visible();
  }
}

function open(next) {
  if (next.page !== route?.page || `${next.runs}` !== `${route.runs}`) {
    page = new (PAGES.get(next.page) ?? ListPage)(next);
    answeredAt = null;
    main.replaceChildren();
    scrollTo(0, 0);
  }
  route = next;
  if (page instanceof ListPage) listRoute = route;
  scroll.open(route);
  releaseFigure();
}

function draw() {
  document.title = [page.crumbs.at(-1)?.text, "orch"].filter(Boolean).join(" · ");
  const list = { text: "Runs", href: listRoute.with({ scroll: listRoute.get("scroll") }) };
  render(
    crumbs,
    [list, ...page.crumbs].map(({ text, href }) => h("a", { href }, text)),
  );
  render(main, page.view(route));
}

function explain(error) {
  const age = answeredAt ? ` This page is as of ${moment(answeredAt)}.` : "";
  if (error instanceof Refusal) return error.message + age;
  reportError(error);
  return "This page has a fault. The browser's console has the details.";
}

async function visible() {
  if (!document.hidden) return;
  await new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));
}

/** An input's `name` is that of its setting in the address. */
function store({ type, name, value, checked }) {
  if (type === "checkbox") {
    const others = route.query.getAll(name).filter((each) => each !== value);
    route.replace({ [name]: checked ? [...others, value] : others });
  } else {
    route.replace({ [name]: value || null });
  }
}

addEventListener("hashchange", follow);
main.addEventListener("zoom", ({ detail }) => {
  location.hash = route.with({ ...NO_ZOOM, ...detail });
});
main.addEventListener("input", ({ target }) => {
  store(target);
  draw();
});
follow();
