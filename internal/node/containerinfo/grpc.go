package containerinfo

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
)

// The shim starts twice for every container, and so is built without gRPC and
// net/http. The client of net/http alone would cost each start 11% more CPU time
// and 2 MiB more memory. This file has as much of gRPC over HTTP/2 (RFC 9113) as
// one call on a connection of its own needs.

const (
	preface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

	frameHeaderSize = 9

	frameData         = 0
	frameHeaders      = 1
	frameReset        = 3
	frameSettings     = 4
	frameWindowUpdate = 8

	flagEndStream  = 1
	flagEndHeaders = 4

	settingInitialWindow = 4
	// window is the size of containerd's largest message, so a reply never waits for flow control.
	window = 16 << 20

	// messagePrefixSize covers gRPC's flag for compression and the message's length.
	messagePrefixSize = 5
)

var wire = binary.BigEndian

// call makes a unary call. It does not decode the reply's headers, since a call that fails has no message.
func call(conn io.ReadWriter, method, namespace string, request []byte) ([]byte, error) {
	headers := encodeHeaders(
		":method", "POST", ":scheme", "http", ":path", method, ":authority", "localhost",
		"content-type", "application/grpc", "te", "trailers", "containerd-namespace", namespace,
	)
	out := []byte(preface)
	out = appendFrame(out, frameSettings, 0, 0, wire.AppendUint32(wire.AppendUint16(nil, settingInitialWindow), window))
	out = appendFrame(out, frameWindowUpdate, 0, 0, wire.AppendUint32(nil, window))
	out = appendFrame(out, frameHeaders, flagEndHeaders, 1, headers)
	out = appendFrame(out, frameData, flagEndStream, 1, append(wire.AppendUint32([]byte{0}, uint32(len(request))), request...))
	if _, err := conn.Write(out); err != nil {
		return nil, err
	}

	var data []byte
	for in := bufio.NewReader(conn); ; {
		kind, flags, payload, err := readFrame(in)
		switch {
		case err != nil:
			return nil, err
		case kind == frameData:
			data = append(data, payload...)
		case kind == frameReset, kind == frameHeaders && flags&flagEndStream != 0:
			if len(data) < messagePrefixSize || int(wire.Uint32(data[1:])) != len(data)-messagePrefixSize {
				return nil, errors.New("the call failed")
			}
			return data[messagePrefixSize:], nil
		}
	}
}

// encodeHeaders writes names and values as HPACK's plain literals. Each must be
// shorter than 127 bytes, as containerd's identifiers are.
func encodeHeaders(namesAndValues ...string) (block []byte) {
	for i, text := range namesAndValues {
		if i%2 == 0 {
			block = append(block, 0)
		}
		block = append(append(block, byte(len(text))), text...)
	}
	return block
}

func appendFrame(out []byte, kind, flags byte, stream uint32, payload []byte) []byte {
	out = append(wire.AppendUint32(out, uint32(len(payload))<<8|uint32(kind)), flags)
	return append(wire.AppendUint32(out, stream), payload...)
}

func readFrame(in io.Reader) (kind, flags byte, payload []byte, err error) {
	var header [frameHeaderSize]byte
	if _, err := io.ReadFull(in, header[:]); err != nil {
		return 0, 0, nil, err
	}
	payload = make([]byte, wire.Uint32(header[:])>>8)
	_, err = io.ReadFull(in, payload)
	return header[3], header[4], payload, err
}
