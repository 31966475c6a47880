package lane

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestOnlyTheOldestOfAKeyHasTheTurn(t *testing.T) {
	type member struct {
		key   int
		turn  <-chan struct{}
		leave func()
	}
	rapid.Check(t, func(t *rapid.T) {
		var set Set[int]
		var members []member
		t.Repeat(map[string]func(*rapid.T){
			"join": func(t *rapid.T) {
				m := member{key: rapid.IntRange(0, 2).Draw(t, "key")}
				m.turn, m.leave = set.Join(m.key)
				members = append(members, m)
			},
			"leave": func(t *rapid.T) {
				if len(members) == 0 {
					t.Skip("nobody to leave")
				}
				i := rapid.IntRange(0, len(members)-1).Draw(t, "member")
				members[i].leave()
				members = slices.Delete(members, i, i+1)
			},
			"": func(t *rapid.T) {
				taken := map[int]bool{}
				for _, m := range members {
					var hasTurn bool
					select {
					case <-m.turn:
						hasTurn = true
					default:
					}
					require.Equal(t, !taken[m.key], hasTurn)
					taken[m.key] = true
				}
				require.Len(t, set.queues, len(taken), "empty queues are dropped")
			},
		})
	})
}
