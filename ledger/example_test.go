package ledger_test

import (
	"fmt"
	"log"

	"github.com/sandboxshim/sandboxshim/ledger"
)

func ExampleLedger_List() {
	// On a node: ledger.OpenRoot("/var/lib/containerd").
	history, err := ledger.Open("testdata/format1")
	if err != nil {
		log.Fatal(err)
	}
	listing, err := history.List(ledger.Query{Namespace: "default", Failed: true})
	if err != nil {
		log.Fatal(err)
	}
	for _, run := range listing.Records {
		if run.Authoritative() {
			fmt.Println(run.ID, "exited with", *run.ExitCode)
		} else {
			fmt.Println(run.ID, "has no observed exit:", run.Source)
		}
	}
	// Output:
	// exited exited with 42
	// oom exited with 137
	// lost has no observed exit: shim-lost
	// running has no observed exit: reboot
	// torn has no observed exit: reboot
}
