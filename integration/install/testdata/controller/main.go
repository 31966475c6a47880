// Controller is a program of another module, which sees only the public packages.
//
//	controller ADDRESS ROOT NAMESPACE ID
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/namespaces"

	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/reattach"
)

func main() {
	address, root, namespace, id := os.Args[1], os.Args[2], os.Args[3], os.Args[4]

	client := must(containerd.New(address))
	defer client.Close()
	exit := must(reattach.New(client, reattach.Options{}).Wait(namespaces.WithNamespace(context.Background(), namespace), id))
	fmt.Printf("reattach: %d at %s\n", exit.Code, exit.At.UTC().Format(time.RFC3339Nano))

	for _, record := range must(must(ledger.OpenRoot(root)).List(ledger.Query{Namespace: namespace, ID: id})).Records {
		fmt.Printf("ledger: %d at %s\n", *record.ExitCode, record.ExitedAt.UTC().Format(time.RFC3339Nano))
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
