package frames

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"net"
	"testing"
	"time"

	"github.com/containerd/ttrpc"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

func frame(frameType byte, body []byte) []byte {
	header := binary.BigEndian.AppendUint32(nil, uint32(len(body)))
	return append(append(header, 0, 0, 0, 7, frameType, 0), body...)
}

func read(b []byte) (Request, error) { return ReadRequest(bufio.NewReader(bytes.NewReader(b))) }

func TestTalksToTheRealClient(t *testing.T) {
	ours, theirs := net.Pipe()
	client := ttrpc.NewClient(theirs)
	defer client.Close()
	r := bufio.NewReader(ours)

	for response, want := range map[string]error{
		"":                                   nil,
		string(Failure(NotFound, "no task")): status.Error(codes.NotFound, "no task"),
		string(Failure(Unavailable, "no server")): status.Error(codes.Unavailable, "no server"),
	} {
		outcome := make(chan error)
		go func() {
			outcome <- client.Call(t.Context(), "service", "Method", wrapperspb.String("hi"), new(wrapperspb.StringValue))
		}()
		req, err := ReadRequest(r)
		require.NoError(t, err)
		assert.Equal(t, []string{"service", "Method", "\n\x02hi"}, []string{string(req.Service), string(req.Method), string(req.Payload)})
		_, err = ours.Write(AppendResponse(nil, req.Stream, []byte(response)))
		require.NoError(t, err)
		assert.ErrorIs(t, <-outcome, want)
	}
}

func TestFramesThatAreNotRequests(t *testing.T) {
	req, err := read(append(frame(3, []byte("stream data")), frame(typeRequest, []byte{requestTimeout << 3, 5})...))
	require.NoError(t, err)
	assert.Equal(t, Request{Stream: 7, Timeout: 5}, req)

}

func TestBadRequestIsRefusedAndTheNextIsRead(t *testing.T) {
	for code, body := range map[Code][]byte{ResourceExhausted: make([]byte, maxBody+1), InvalidArgument: {10, 200}} {
		r := bufio.NewReader(bytes.NewReader(append(frame(typeRequest, body), frame(typeRequest, []byte{requestTimeout << 3, 5})...)))
		_, err := ReadRequest(r)
		var refusal *Refusal
		require.ErrorAs(t, err, &refusal)
		assert.Equal(t, code, refusal.Code)
		assert.EqualValues(t, 7, refusal.Stream)
		next, err := ReadRequest(r)
		require.NoError(t, err)
		assert.Equal(t, Request{Stream: 7, Timeout: 5}, next)
	}
}

// Whatever the real library takes for a request must mean the same here.
func FuzzReadRequest(f *testing.F) {
	seed, err := proto.Marshal(&ttrpc.Request{
		Service: "s", Method: "m", Payload: []byte("p"), TimeoutNano: 9, Metadata: []*ttrpc.KeyValue{{Key: "k", Value: "v"}},
	})
	require.NoError(f, err)
	f.Add(seed)
	f.Add(frame(typeRequest, seed))
	f.Fuzz(func(t *testing.T, input []byte) {
		_, _ = read(input)
		got, err := read(frame(typeRequest, input))
		var want ttrpc.Request
		if proto.Unmarshal(input, &want) != nil || len(want.ProtoReflect().GetUnknown()) > 0 {
			return
		}
		require.NoError(t, err)
		require.Equal(t, want.GetService(), string(got.Service))
		require.Equal(t, want.GetMethod(), string(got.Method))
		require.Equal(t, string(want.GetPayload()), string(got.Payload))
		require.Equal(t, time.Duration(want.GetTimeoutNano()), got.Timeout)
	})
}
