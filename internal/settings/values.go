package settings

import (
	"fmt"
	"math"
	"path/filepath"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/docker/go-units"
)

const day = 24 * time.Hour

// A setter checks a decoded TOML value and stores it.
type setter func(value any) error

// text takes an empty string as unset, as runc's options do.
func text(field *string) setter {
	return func(value any) error {
		s, ok := value.(string)
		if !ok || strings.ContainsFunc(s, unicode.IsControl) {
			return want("a string without control characters", value)
		}
		if s != "" {
			*field = s
		}
		return nil
	}
}

func absolutePath(field *string) setter {
	return func(value any) error {
		if s, ok := value.(string); !ok || s != "" && !filepath.IsAbs(s) {
			return want("an absolute path", value)
		}
		return text(field)(value)
	}
}

func boolean(field *bool) setter {
	return func(value any) error {
		b, ok := value.(bool)
		if !ok {
			return want("true or false, without quotes", value)
		}
		*field = b
		return nil
	}
}

func optionalBoolean(field **bool) setter {
	return func(value any) error {
		// A new bool: the old one is shared with the node's settings.
		*field = new(bool)
		return boolean(*field)(value)
	}
}

func ownerID(field *uint32) setter {
	return func(value any) error {
		// To chown, the largest uint32 means "leave as it is".
		n, ok := value.(int64)
		if !ok || n < 0 || n >= math.MaxUint32 {
			return want("a whole number from 0 to 4294967294, without quotes", value)
		}
		*field = uint32(n)
		return nil
	}
}

func count(field *int) setter {
	return func(value any) error {
		n, ok := value.(int64)
		if !ok || n < 1 || n > math.MaxInt32 {
			return want("a whole number from 1 to 2147483647, without quotes", value)
		}
		*field = int(n)
		return nil
	}
}

func size(field *int64) setter {
	return func(value any) error {
		n, _ := value.(int64)
		if s, ok := value.(string); ok {
			n, _ = units.RAMInBytes(s) // negative with an error
		}
		// The upper bound also catches a size that overflowed.
		if n < 1 || n > units.PiB {
			return want(`a size from 1 byte to 1PiB, such as "64MiB"`, value)
		}
		*field = n
		return nil
	}
}

func duration(field *time.Duration) setter {
	return func(value any) error {
		s, _ := value.(string)
		d, ok := parseDuration(s)
		if !ok || d <= 0 {
			return want(`a positive duration under 292 years, such as "30d" or "12h"`, value)
		}
		*field = d
		return nil
	}
}

// parseDuration is time.ParseDuration with an optional leading number of days.
func parseDuration(s string) (time.Duration, bool) {
	days, rest, ok := strings.Cut(s, "d")
	if !ok {
		d, err := time.ParseDuration(s)
		return d, err == nil
	}
	if strings.Trim(days, "0123456789.") != "" {
		return 0, false
	}
	hours, err := time.ParseDuration(days + "h")
	if err != nil || hours > math.MaxInt64/24 {
		return 0, false
	}
	if rest == "" {
		return 24 * hours, true
	}
	// A sum that overflows is negative, which the caller refuses.
	d, err := time.ParseDuration(rest)
	return 24*hours + d, err == nil && d >= 0
}

// onlyUnset accepts a key that has no effect here, while it asks for none.
func onlyUnset(reason string) setter {
	return func(value any) error {
		if value == "" || value == int64(0) {
			return nil
		}
		return fmt.Errorf("cannot be set: %s", reason)
	}
}

func want(what string, value any) error {
	got := fmt.Sprint(value)
	switch v := value.(type) {
	case string:
		got = strconv.Quote(v)
	case float64:
		got = "the float " + got
	case []any:
		got = "an array"
	case map[string]any:
		got = "a table"
	}
	return fmt.Errorf("want %s, got %s", what, got)
}
