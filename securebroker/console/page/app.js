// The frame: the token, the theme, who we are, whether we are connected, and which view shows.

import { poll } from "./api.js";
import { chat } from "./chat.js";
import { h, show } from "./dom.js";
import { letters } from "./letters.js";
import { overview } from "./overview.js";
import { code, empty, theirs } from "./parts.js";
import { topics } from "./topics.js";

const VIEWS = [
  { id: "overview", title: "Overview", open: overview, needsAdmin: true },
  { id: "topics", title: "Topics", open: topics },
  { id: "letters", title: "Dead letters", open: letters, needsAdmin: true },
  { id: "chat", title: "Chat", open: chat },
];
const [main, nav, banner, badge, themeButton] = ["main", "nav", "#banner", "#who", "#theme"].map((selector) =>
  document.querySelector(selector),
);
let who = null;
let current = new AbortController();

function takeToken() {
  if (!location.hash.startsWith("#token=")) return;
  localStorage.token = location.hash.slice("#token=".length);
  history.replaceState(null, "", location.pathname);
  who = null;
}

function route() {
  if (!who) return;
  const allowed = VIEWS.filter((view) => who.admin || !view.needsAdmin);
  const view = VIEWS.find((each) => `#${each.id}` === location.hash) ?? allowed.at(who.admin ? 0 : -1);
  show(
    nav,
    allowed.map((each) => h("a", { href: `#${each.id}`, "aria-current": each === view && "page" }, each.title)),
  );
  document.title = `${view.title} · securebroker`;
  current.abort();
  current = new AbortController();
  const content = allowed.includes(view)
    ? view.open(current.signal, who)
    : empty("This view is for administrators", "Run ", code("securebroker console --as admin"), " to see it.");
  main.replaceChildren(h("h1.unseen", {}, view.title), content);
}

function setState(problem) {
  banner.hidden = !problem;
  show(banner, problem && theirs(problem));
  main.classList.toggle("stale", Boolean(problem));
  const dot = h(`span.dot.${problem ? "bad" : "good"}`, {
    role: "img",
    "aria-label": problem ? "Disconnected" : "Connected",
  });
  show(badge, who && [dot, h("strong", {}, theirs(who.identity)), h("span.muted.wide", {}, who.url)]);
}

function setTheme(theme) {
  const isDark = theme ? theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  const other = isDark ? "light" : "dark";
  if (theme) document.documentElement.dataset.theme = localStorage.theme = theme;
  themeButton.textContent = isDark ? "Light" : "Dark";
  themeButton.ariaLabel = `Use the ${other} theme`;
  themeButton.onclick = () => setTheme(other);
}

takeToken();
setTheme(localStorage.theme);
const askWho = poll(new AbortController().signal, {
  name: "who",
  onAnswer(answer) {
    const isNew = answer.admin !== who?.admin || answer.identity !== who.identity;
    who = answer;
    setState("");
    if (isNew) route();
  },
  onRefusal: ({ status, message }) => setState(status === 503 ? `Disconnected, and trying again: ${message}` : message),
});
addEventListener("hashchange", () => (takeToken(), who ? route() : askWho()));
