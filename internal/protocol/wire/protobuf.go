package wire

import (
	"encoding/binary"
	"errors"
	"slices"
	"time"
)

// Wire types of protocol buffers.
const (
	typeVarint  = 0
	typeFixed64 = 1
	typeBytes   = 2
	typeFixed32 = 5
)

// ErrMalformed reports bytes that are not a valid message.
var ErrMalformed = errors.New("malformed message")

// Field is one field of a message in the protocol buffers wire format.
type Field struct {
	Number uint64
	Int    uint64 // the value of a varint
	Bytes  []byte // the value of any other type; part of the input
}

// NextField splits the first field off b.
func NextField(b []byte) (f Field, rest []byte, err error) {
	tag, n := binary.Uvarint(b)
	if n <= 0 || tag>>3 == 0 {
		return f, nil, ErrMalformed
	}
	f.Number, b = tag>>3, b[n:]

	var size uint64
	switch tag & 7 {
	case typeVarint:
		f.Int, n = binary.Uvarint(b)
	case typeBytes:
		size, n = binary.Uvarint(b)
	case typeFixed64:
		size, n = 8, 0
	case typeFixed32:
		size, n = 4, 0
	default:
		return f, nil, ErrMalformed
	}
	if tag&7 != typeFixed64 && tag&7 != typeFixed32 && n <= 0 || size > uint64(len(b)-n) {
		return f, nil, ErrMalformed
	}
	f.Bytes = b[n:][:size]
	return f, b[n:][size:], nil
}

// AppendInt appends a varint field, unless it is zero.
func AppendInt(b []byte, number, v uint64) []byte {
	if v == 0 {
		return b
	}
	return binary.AppendUvarint(binary.AppendUvarint(b, number<<3|typeVarint), v)
}

// AppendBytes appends a length-delimited field.
func AppendBytes[T string | []byte](b []byte, number uint64, v T) []byte {
	b = binary.AppendUvarint(b, number<<3|typeBytes)
	return append(binary.AppendUvarint(b, uint64(len(v))), v...)
}

// composite lists pointers to its fields, each at the index that is its number
// in wire.proto. That replaces reflection and generated code, either of which
// would cost every keeper memory.
type composite interface{ fields() fieldList }

// fieldList is an array, because a slice would be allocated for every message.
type fieldList [13]any

// repeated is a list of composites.
type repeated interface {
	len() int
	at(i int) composite
	grow() composite
}

type list[T any, P interface {
	*T
	composite
}] struct{ items *[]T }

func (l list[T, P]) len() int           { return len(*l.items) }
func (l list[T, P]) at(i int) composite { return P(&(*l.items)[i]) }
func (l list[T, P]) grow() composite {
	*l.items = append(*l.items, *new(T))
	return l.at(l.len() - 1)
}

func appendFields(b []byte, c composite) []byte {
	for i, field := range c.fields() {
		number := uint64(i)
		switch v := field.(type) {
		case nil: // no field has this number
		case *bool:
			if *v {
				b = AppendInt(b, number, 1)
			}
		case *uint32:
			b = AppendInt(b, number, uint64(*v))
		case *uint64:
			b = AppendInt(b, number, *v)
		case *int64:
			b = AppendInt(b, number, uint64(*v))
		case *time.Duration:
			b = AppendInt(b, number, uint64(*v))
		case *string:
			if *v != "" {
				b = AppendBytes(b, number, *v)
			}
		case *[]byte:
			if len(*v) > 0 {
				b = AppendBytes(b, number, *v)
			}
		case *[]string:
			for _, s := range *v {
				b = AppendBytes(b, number, s)
			}
		case composite:
			b = appendNested(b, number, v)
		case repeated:
			for i := range v.len() {
				b = appendNested(b, number, v.at(i))
			}
		default:
			panic("wire: field of unsupported type")
		}
	}
	return b
}

func appendNested(b []byte, number uint64, c composite) []byte {
	b = binary.AppendUvarint(b, number<<3|typeBytes)
	start := len(b)
	b = appendFields(b, c)
	var size [binary.MaxVarintLen64]byte
	return slices.Insert(b, start, binary.AppendUvarint(size[:0], uint64(len(b)-start))...)
}

// parseFields fills c with copies of the values in b.
func parseFields(b []byte, c composite) error {
	fields := c.fields()
	for len(b) > 0 {
		f, rest, err := NextField(b)
		if err != nil {
			return err
		}
		b = rest
		if f.Number >= uint64(len(fields)) {
			continue
		}
		switch v := fields[f.Number].(type) {
		case *bool:
			*v = f.Int != 0
		case *uint32:
			*v = uint32(f.Int)
		case *uint64:
			*v = f.Int
		case *int64:
			*v = int64(f.Int)
		case *time.Duration:
			*v = time.Duration(f.Int)
		case *string:
			*v = string(f.Bytes)
		case *[]byte:
			*v = append((*v)[:0], f.Bytes...)
		case *[]string:
			*v = append(*v, string(f.Bytes))
		case composite:
			err = parseFields(f.Bytes, v)
		case repeated:
			err = parseFields(f.Bytes, v.grow())
		}
		if err != nil {
			return err
		}
	}
	return nil
}
