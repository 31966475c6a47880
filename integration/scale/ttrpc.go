package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"github.com/containerd/ttrpc"
	"google.golang.org/protobuf/types/known/emptypb"
)

// measureTTRPC shows what ttrpc's own server keeps for a connection. It enters a
// request in its table after starting the handler, so a quick answer can delete
// the entry before it is made. The stock shim uses that server; ours does not.
func measureTTRPC(ctx context.Context, calls int) error {
	dir, err := os.MkdirTemp("", "ttrpc")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	listener, err := net.Listen("unix", filepath.Join(dir, "socket"))
	if err != nil {
		return err
	}
	defer listener.Close()
	server, err := ttrpc.NewServer()
	if err != nil {
		return err
	}
	defer server.Close()
	server.Register("scale", map[string]ttrpc.Method{
		"Nothing": func(context.Context, func(any) error) (any, error) { return new(emptypb.Empty), nil },
	})
	go func() { _ = server.Serve(ctx, listener) }()

	printHeader("ttrpc's own server with an empty handler. Growth of the live heap on one connection:",
		"At once", "Calls", "Bytes", "Objects", "Bytes after it closes")
	for _, atOnce := range []int{1, callers} {
		conn, err := net.Dial("unix", listener.Addr().String())
		if err != nil {
			return err
		}
		client := ttrpc.NewClient(conn)
		call := func(int) error { return client.Call(ctx, "scale", "Nothing", new(emptypb.Empty), new(emptypb.Empty)) }
		if err := each(0, 1000, atOnce, call); err != nil {
			return fmt.Errorf("warm up: %w", err)
		}
		bytesBefore, objectsBefore := liveHeap()
		if err := each(0, calls, atOnce, call); err != nil {
			return err
		}
		bytes, objects := liveHeap()
		_ = client.Close()
		time.Sleep(time.Second)
		bytesAfter, _ := liveHeap()
		printRow(atOnce, calls, bytes-bytesBefore, objects-objectsBefore, bytesAfter-bytesBefore)
	}
	return nil
}

func liveHeap() (bytes, objects int64) {
	// The second collection empties the pools.
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc), int64(stats.HeapObjects)
}
