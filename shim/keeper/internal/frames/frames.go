// Package frames reads ttrpc requests and writes ttrpc responses. The Task
// service has no streaming methods, so there is nothing else to relay.
package frames

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
)

const (
	headerSize = 10
	maxBody    = 4 << 20

	typeRequest  = 1
	typeResponse = 2
)

// Field numbers of ttrpc's Request and Response, and of google.rpc.Status.
const (
	requestService = 1
	requestMethod  = 2
	requestPayload = 3
	requestTimeout = 4

	responseStatus = 1

	statusCode    = 1
	statusMessage = 2
)

// Request is a ttrpc request. Its bytes are valid until the next one is read.
type Request struct {
	Stream                   uint32
	Service, Method, Payload []byte
	Timeout                  time.Duration
}

// Refusal is the error for a request that is too large or malformed. The caller
// sends the response and reads on, as a ttrpc server does.
type Refusal struct {
	Stream  uint32
	Code    Code
	Message string
}

func (r *Refusal) Error() string { return r.Message }

// ReadRequest reads the next request, and skips frames of other types.
func ReadRequest(r *bufio.Reader) (Request, error) {
	for {
		header, err := wire.Take(r, headerSize)
		if err != nil {
			return Request{}, err
		}
		size, stream, frameType := binary.BigEndian.Uint32(header), binary.BigEndian.Uint32(header[4:]), header[8]
		if size > maxBody {
			if _, err := io.CopyN(io.Discard, r, int64(size)); err != nil {
				return Request{}, err
			}
			return Request{}, &Refusal{stream, ResourceExhausted, fmt.Sprintf("the request has %d bytes, and the maximum message size is %d", size, maxBody)}
		}
		body, err := wire.Take(r, int(size))
		if err != nil {
			return Request{}, err
		}
		if frameType == typeRequest {
			return parseRequest(stream, body)
		}
	}
}

func parseRequest(stream uint32, body []byte) (Request, error) {
	req := Request{Stream: stream}
	for len(body) > 0 {
		f, rest, err := wire.NextField(body)
		if err != nil {
			return Request{}, &Refusal{stream, InvalidArgument, "the request is not a valid ttrpc message"}
		}
		body = rest
		switch f.Number {
		case requestService:
			req.Service = f.Bytes
		case requestMethod:
			req.Method = f.Bytes
		case requestPayload:
			req.Payload = f.Bytes
		case requestTimeout:
			req.Timeout = time.Duration(f.Int)
		}
	}
	return req, nil
}

// AppendResponse appends the frame that carries an encoded response. An empty
// response is a success with an empty message.
func AppendResponse(b []byte, stream uint32, response []byte) []byte {
	b = binary.BigEndian.AppendUint32(b, uint32(len(response)))
	b = binary.BigEndian.AppendUint32(b, stream)
	return append(append(b, typeResponse, 0), response...)
}

// A Code is one of gRPC's error codes.
type Code uint64

// The errors that a keeper gives by itself.
const (
	InvalidArgument   Code = 3
	NotFound          Code = 5
	ResourceExhausted Code = 8
	Unavailable       Code = 14
)

// Failure encodes a response with an error.
func Failure(code Code, message string) []byte {
	status := wire.AppendBytes(wire.AppendInt(nil, statusCode, uint64(code)), statusMessage, message)
	return wire.AppendBytes(nil, responseStatus, status)
}
