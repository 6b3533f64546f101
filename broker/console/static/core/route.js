// Where the user is: "#/queues/VHOST/NAME?tab=messages". Every view can be bookmarked.

export function href(segments, query = {}) {
  const chosen = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return `#/${segments.map(encodeURIComponent).join("/")}${chosen.size ? `?${chosen}` : ""}`;
}

export function currentRoute() {
  const [, where, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/);
  return {
    segments: where.split("/").map(decoded),
    query: Object.fromEntries(new URLSearchParams(query)),
  };
}

function decoded(segment) {
  try {
    return decodeURIComponent(segment);
  } catch {
    return segment; // A stray percent sign, typed by hand.
  }
}

export function go(segments, query) {
  location.hash = href(segments, query);
}
