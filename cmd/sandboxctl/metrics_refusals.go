package main

import "github.com/sandboxshim/sandboxshim/internal/protocol/refusal"

var refusedCreatesTotal = counter("refused_creates_total", "Tasks that could not be created, by cause.", "cause")

// collectRefusals gives every cause, even at 0. Prometheus would not see the first rise of a new series.
func (c *collector) collectRefusals(s scrape) error {
	for _, cause := range refusal.Causes() {
		count, err := refusal.Counted(address(c.cmd), cause)
		if err != nil {
			return err
		}
		s.set(refusedCreatesTotal, float64(count), string(cause))
	}
	return nil
}
