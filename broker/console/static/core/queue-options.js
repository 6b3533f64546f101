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

  /** Lets `tableField` suggest the arguments that have an effect on the type in `typeField`. */
  suggestArguments(typeField, tableField) {
    const suggest = () => {
      const rows = this.#argumentsOf(typeField.read()).filter((row) => row.name !== "queue-type");
      tableField.suggest(suggestions(rows, "argument"));
    };
    typeField.element.addEventListener("change", suggest);
    suggest();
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

const UNBOUNDED = ` to ${2n ** 63n - 1n}`;
const VALUE_TYPES = { integer: "number", boolean: "boolean", other: "JSON" };

const suggestions = (rows, field) =>
  rows
    .map((row) => ({
      key: row[field],
      hint: `${row.meaning}. It takes ${row.expected.replace(UNBOUNDED, " up")}.`,
      type: VALUE_TYPES[row.type],
    }))
    .sort((one, other) => one.key.localeCompare(other.key));
