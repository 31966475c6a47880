//go:build race

package sim

// shortRun is the number of lifecycles that take a few seconds under the race detector.
const shortRun = 1000
