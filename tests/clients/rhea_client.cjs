// Sends 1,000 messages and a large one with rhea, takes them back, and prints what it saw.
const [host, queue] = process.argv.slice(2);
const container = require("rhea");
const bodies = [...Array(1000).keys(), "x".repeat(300000)];
const seen = { accepted: 0, received: [], retried: null };
let sent = 0;

const connection = container.connect({ host, port: 5672, username: "guest", password: "guest" });
connection.open_sender(`/queues/${queue}`);
container.on("sendable", ({ sender }) => {
  while (sender.sendable() && sent < bodies.length) {
    sender.send({ durable: true, body: bodies[sent++] });
  }
});
container.on("accepted", () => {
  if (++seen.accepted < bodies.length) return;
  connection.open_receiver({ source: `/queues/${queue}`, autoaccept: false });
});
container.on("message", ({ message, delivery }) => {
  if (message.delivery_count) {
    seen.retried = [message.delivery_count, message.message_annotations["x-opt-why"]];
    delivery.accept();
    setImmediate(() => connection.close());
  } else if (seen.received.push(message.body) < bodies.length) {
    delivery.accept();
  } else {
    // rhea would join this outcome with the acceptances of the same turn.
    const outcome = { delivery_failed: true, message_annotations: { "x-opt-why": "busy" } };
    setTimeout(() => delivery.modified(outcome), 10);
  }
});
container.on("connection_close", () => console.log(JSON.stringify(seen)));
