// Keeps the reader's choices in the address, so that Back, a reload and a shared link keep them.

const choices = () => new URLSearchParams(location.hash.slice(1));
const views = []; // Each is a function that shows one part of the page as the address says.

function remember(changes) {
  const all = choices();
  for (const name of ["at", "mark-name", "mark-step"]) all.delete(name);
  for (const [name, value] of Object.entries(changes)) all.set(name, value);
  history.pushState(null, "", `#${all}`);
}

function showChoices() {
  for (const show of views) show();
  byId(choices().get("at"))?.scrollIntoView({ block: choices().has("mark-step") ? "center" : "start" });
}

// It listens on the way down, so that the address is new before any chart is drawn again.
document.addEventListener("change", ({ target }) => remember({ [target.id]: target.value }), true);
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  remember(Object.fromEntries(new URLSearchParams(link.hash.slice(1))));
  showChoices();
});
addEventListener("popstate", showChoices);
addEventListener("DOMContentLoaded", showChoices);
