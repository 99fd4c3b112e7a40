// What piscina loads, with `require`. A thread that is stopped while it requires an ES module aborts Node 20.
module.exports = async (task) => (await import('#thread')).default(task);
