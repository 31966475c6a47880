// Package exitfeed carries a node's exits from the chart's installer to its agent.
//
// Only root can read the ledger, and only containerd and the shim's settings know where it is. So the
// installer's container reads it, and the agent needs neither root nor any of the node's files.
//
// The installer sends each connection the line of every ended run in the ledger, then an empty
// line, and from then on the lines of runs as they end. It takes no request. Nobody stores how far
// the agent has come, so no restart, power cut or step of the clock can make it skip a run.
package exitfeed

// Socket is the feed's path, on the node and in the agent's container, which mounts its directory.
const Socket = "/run/containerd-shim-sandbox-agent/feed/exits.sock"
