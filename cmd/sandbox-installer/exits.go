package main

import (
	"context"

	"github.com/urfave/cli/v3"

	"github.com/sandboxshim/sandboxshim/internal/exitfeed"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
)

func feedAgent(ctx context.Context, cmd *cli.Command) (exitCode int) {
	return runOnNode(ctx, nodeFiles, "sandbox-installer", "feed", "--address", cmd.String("address"), "--node", cmd.String("node"))
}

func feedCommand() *cli.Command {
	return &cli.Command{Name: "feed", Usage: "send the ledger's exits to the node's agent", Hidden: true, Action: feed}
}

func feed(ctx context.Context, cmd *cli.Command) error {
	listener, err := exitfeed.Listen(exitfeed.Socket)
	if err != nil {
		return err
	}
	find := func(ctx context.Context) (ledgerfile.Dir, error) { return findLedger(ctx, cmd.String("address")) }
	return exitfeed.Server{Node: cmd.String("node"), FindLedger: find}.Serve(ctx, listener)
}

// findLedger never guesses the root, since the agent would follow an empty ledger without a word.
func findLedger(ctx context.Context, address string) (ledgerfile.Dir, error) {
	ctx, cancel := context.WithTimeout(ctx, discovery.AnswerTimeout)
	defer cancel()
	containerd, err := discovery.Connect(ctx, address)
	if err != nil {
		return "", err
	}
	defer containerd.Close()
	root, err := containerd.Root(ctx)
	return ledgerfile.DefaultDir(root), err
}
