//go:build !race

package sim

// shortRun is the number of lifecycles that take a few seconds.
const shortRun = 10_000
