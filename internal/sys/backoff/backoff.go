// Package backoff spaces out retries and polls. It reads no clock and draws no
// random number, so it behaves the same under a simulated clock.
package backoff

import "time"

// Pauses is a series of pauses, each twice as long as the last, up to a limit.
type Pauses struct{ first, longest, next time.Duration }

// New returns a series that begins with first and grows to longest.
func New(first, longest time.Duration) Pauses {
	return Pauses{first: first, longest: longest, next: first}
}

// Next returns the next pause.
func (p *Pauses) Next() time.Duration {
	pause := p.next
	p.next = min(2*pause, p.longest)
	return pause
}

// Reset begins the series again.
func (p *Pauses) Reset() { p.next = p.first }

// Longest returns the limit.
func (p Pauses) Longest() time.Duration { return p.longest }
