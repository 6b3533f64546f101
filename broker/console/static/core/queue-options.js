// The node's table of queue options, from which the forms for queues and policies are built.

import { get } from "./api.js";

export class QueueOptions {
  #rows;

  /** Fetches the table, unless it is here already. */
  async load() {
    this.#rows ??= await get("queue-options");
  }

  get types() {
    return this.#rows.find((row) => row.name === "queue-type").choices;
  }

  /** The argument that sets this type's "voters" or "non-voters", if it has one. */
  replicaArgument(type, replicas) {
    return this.#argumentsOf(type).find((row) => row.replicas === replicas)?.argument;
  }

  /** Suggestions for the arguments that have an effect on this type and no field of their own. */
  argumentKeys(type) {
    const rows = this.#argumentsOf(type).filter((r) => !r.replicas && r.name !== "queue-type");
    return suggestions(rows, "argument");
  }

  /** Suggestions for the keys of a policy or an operator policy. */
  policyKeys(isOperator) {
    const isAllowed = (row) => (isOperator ? row.operator_precedence : row.policy_types.length);
    return suggestions(this.#rows.filter(isAllowed), "name");
  }

  #argumentsOf(type) {
    const hasEffect = (row) => row.argument_types.includes(type) && !row.ignored_by.includes(type);
    return this.#rows.filter(hasEffect);
  }
}

const suggestions = (rows, field) =>
  rows.map((row) => [row[field], `${row.meaning}. It takes ${row.expected}.`]).sort();
