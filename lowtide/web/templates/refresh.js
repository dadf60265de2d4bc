// The server renders everything. This keeps the token, fetches the page anew, and says when that fails.

const TOKEN = "lowtide-token"; // in localStorage, which no other port of this host can read
const PATIENCE_MS = 60000;
const LATE_MS = 5000; // after a refresh was due
const DIFF_CHANGED = "The diff has changed since you opened it. Reload the page to read the new one.";

const byId = (id) => document.getElementById(id);
const view = byId("view");
const isSignedOut = () => view.hasAttribute("data-signed-out");
const everyMs = () => view.dataset.every * 1000;

let lastRequest = 0;
let isFetching = false;
let triedAt = Date.now();
let freshAt = Date.now();
let failure = "";

function ask(path, options = {}, token = localStorage[TOKEN]) {
  const headers = { Authorization: `Bearer ${token ?? ""}` };
  return fetch(path, { signal: AbortSignal.timeout(PATIENCE_MS), ...options, headers });
}

// This goes by the clock, so it also covers a request that hangs and a phone that slept.
function tellAge() {
  const isStale = !isSignedOut() && Boolean(failure || Date.now() - freshAt > everyMs() + LATE_MS);
  const minutes = Math.floor((Date.now() - freshAt) / 60000);
  const text = `This is out of date, by ${minutes ? `${minutes} min` : "under a minute"}. ${failure || "Waiting for lowtide."}`;
  if (isStale && byId("stale").textContent !== text) byId("stale").textContent = text;
  byId("stale").hidden = !isStale;
}

function explain(form, text) {
  form.querySelector("[data-error]").textContent = text;
}

function refuse(status) {
  if (!localStorage[TOKEN]) return;
  localStorage.removeItem(TOKEN);
  const cause = status === 403 ? "it is a tenant's" : "it is mistyped, or has been replaced";
  explain(byId("sign-in"), `That is not an operator's token: ${cause}.`);
}

async function refresh() {
  const request = ++lastRequest;
  isFetching = true;
  const reply = await ask(location.pathname + location.search).catch(() => null);
  const text = await reply?.text().catch(() => "");
  if (request !== lastRequest) return;
  const page = new DOMParser().parseFromString(text ?? "", "text/html");
  const fresh = page.getElementById("view");
  const hasFigures = !isSignedOut() && !byId("problem");
  if (!fresh) {
    failure = "lowtide does not answer.";
    if (isSignedOut()) explain(byId("sign-in"), failure);
  } else if (reply.status >= 500 && hasFigures) {
    failure = page.getElementById("problem").textContent; // What was typed or read stays.
  } else if (view.dataset.digest && (fresh.dataset.digest ?? view.dataset.digest) !== view.dataset.digest) {
    failure = DIFF_CHANGED; // Renewing it would let Keep merge what nobody has read.
  } else {
    const draft = view.querySelector("textarea");
    morph(view, fresh);
    rescue(draft);
    if (!draft) restoreDraft();
    if (reply.ok) endOutage();
    document.title = page.title;
    [failure, freshAt] = ["", Date.now()];
    if (isSignedOut()) refuse(reply.status);
  }
  [isFetching, triedAt, view.hidden] = [false, Date.now(), false];
  tellAge();
}

function keepFresh() {
  tellAge();
  const isDue = Date.now() - triedAt >= (failure ? 2000 : everyMs());
  if (isDue && failure !== DIFF_CHANGED && !isFetching && !isSignedOut() && !document.hidden) refresh();
}

async function start() {
  const address = new URL(location);
  const code = new URLSearchParams(address.hash.slice(1)).get("once");
  const token = address.searchParams.get("token");
  if (code || token) {
    address.searchParams.delete("token");
    history.replaceState(null, "", address.pathname + address.search);
  }
  if (token && !isSignedOut()) localStorage[TOKEN] = token;
  const complain = (text) => isSignedOut() && explain(byId("sign-in"), text);
  if (token) complain("The token in that link is not an operator's.");
  view.hidden = isSignedOut() && Boolean(code || localStorage[TOKEN]);
  // The code is used up even by a browser that is signed in, or it would stay good in the history.
  if (code) {
    const answer = await ask("/sign-in", { method: "POST" }, code).then((reply) => reply.json()).catch(() => ({}));
    if (answer.token) localStorage[TOKEN] = answer.token;
    else complain(answer.error ?? "lowtide does not answer.");
  }
  if (isSignedOut() && localStorage[TOKEN]) await refresh();
  view.hidden = false;
  // A page arrives empty, so the browser cannot find the way back to where the reader was.
  if (history.state) scrollTo(0, history.state.scrollY);
}

addEventListener("beforeunload", () => history.replaceState({ scrollY }, ""));
addEventListener("hashchange", start);
addEventListener("pageshow", ({ persisted }) => persisted && refresh());
addEventListener("storage", refresh); // Another tab has signed in or out.
document.addEventListener("visibilitychange", keepFresh);
setInterval(keepFresh, 250);
start();
