package reattach_test

import (
	"context"
	"errors"
	"fmt"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/defaults"

	"github.com/sandboxshim/sandboxshim/reattach"
)

// The directory examples has two whole programs: a controller's start-up, and a
// short job whose driver reports its end too early.
func Example() {
	client, err := containerd.New(defaults.DefaultAddress, containerd.WithDefaultNamespace("default"))
	if err != nil {
		fmt.Println(err)
		return
	}
	defer client.Close()

	exit, err := reattach.New(client, reattach.Options{}).Wait(context.Background(), "job")
	switch {
	case errors.Is(err, reattach.ErrLost):
		fmt.Println("it is over, but nobody saw how:", err)
	case err != nil:
		fmt.Println("it may still be running:", err)
	default:
		fmt.Println("it exited with", exit.Code, "at", exit.At)
	}
}
