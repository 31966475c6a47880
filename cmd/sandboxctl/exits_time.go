package main

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// tableTime is how a table on a terminal shows a time.
const tableTime = time.DateTime + " MST"

var leadingDays = regexp.MustCompile(`^(\d{1,5})d(\d.*)?$`)

// parseTime takes a time ago, RFC 3339, or a day, a time of day or both in the zone of now.
func parseTime(text string, now time.Time) (time.Time, error) {
	if t, ok := parseClock(text, now); ok {
		return t, nil
	}
	text = strings.NewReplacer("today", now.Format(time.DateOnly), "yesterday", now.AddDate(0, 0, -1).Format(time.DateOnly)).Replace(text)
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05", time.DateTime, "2006-01-02T15:04", "2006-01-02 15:04", time.DateOnly} {
		if t, err := time.ParseInLocation(layout, text, now.Location()); err == nil {
			return t, nil
		}
	}
	// Go would take the name of any other zone for UTC.
	if t, err := time.ParseInLocation(tableTime, text, now.Location()); err == nil && (t.Location() == now.Location() || t.Location() == time.UTC) {
		return t, nil
	}
	if parts := leadingDays.FindStringSubmatch(text); parts != nil {
		// Go has no unit for days, but adds up repeated units.
		days, _ := strconv.Atoi(parts[1])
		text = fmt.Sprintf("%dh%s", 24*days, parts[2])
	}
	ago, err := time.ParseDuration(text)
	if err != nil {
		return time.Time{}, errors.New("want a duration such as 90m or 1d, or a time such as 22:00, yesterday or 2026-03-01T12:00:00Z")
	} else if ago <= 0 {
		return time.Time{}, errors.New("the duration must be positive")
	}
	return now.Add(-ago), nil
}

// parseClock returns when the clock last showed a time of day.
func parseClock(text string, now time.Time) (time.Time, bool) {
	for _, layout := range []string{"15:04", time.TimeOnly} {
		if clock, err := time.Parse(layout, text); err == nil {
			t := time.Date(now.Year(), now.Month(), now.Day(), clock.Hour(), clock.Minute(), clock.Second(), 0, now.Location())
			if t.After(now) {
				t = t.AddDate(0, 0, -1)
			}
			return t, true
		}
	}
	return time.Time{}, false
}
