package wire

import (
	"fmt"
	"math"
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// schema has the declarations of each message and enum, in a normal form.
type schema map[string][]string

// declaration drops what differs between the naming styles of Go and protobuf.
func declaration(name string, number int) string {
	return fmt.Sprintf("%s = %d", strings.ToLower(strings.ReplaceAll(name, "_", "")), number)
}

func TestSchemaDescribesTheCode(t *testing.T) {
	code := schema{"Kind": {declaration("KindNone", 0)}}
	for kind := range math.MaxUint8 + 1 {
		if m := newMessage(uint8(kind)); m != nil {
			require.EqualValues(t, kind, m.kind())
			code["Kind"] = append(code["Kind"], declaration("Kind"+code.add(t, m), kind))
		}
	}
	for name, fault := range map[string]Fault{
		"None": FaultNone, "Other": FaultOther, "Unsupported": FaultUnsupported,
		"Gone": FaultGone, "Interrupted": FaultInterrupted, "Exhausted": FaultExhausted, "Missing": FaultMissing,
	} {
		code["Fault"] = append(code["Fault"], declaration("Fault"+name, int(fault)))
	}

	file := readSchema(t)
	assert.Len(t, file, len(code))
	for name, declarations := range code {
		assert.Contains(t, file, name)
		assert.ElementsMatch(t, declarations, file[name], name)
	}
}

func readSchema(t *testing.T) schema {
	t.Helper()
	text, err := os.ReadFile("wire.proto")
	require.NoError(t, err)
	s := schema{}
	for _, block := range regexp.MustCompile(`(?m)^(?:message|enum) (\w+) \{([^}]*)\}`).FindAllStringSubmatch(string(text), -1) {
		s[block[1]] = nil
		for _, line := range regexp.MustCompile(`(?m)^ +(.* = \d+);`).FindAllStringSubmatch(block[2], -1) {
			s[block[1]] = append(s[block[1]], strings.ToLower(strings.ReplaceAll(line[1], "_", "")))
		}
	}
	return s
}

// add describes a message and those inside it, and returns its name.
func (s schema) add(t *testing.T, c composite) string {
	t.Helper()
	numbers := map[uintptr]int{}
	for number, field := range c.fields() {
		if field == nil {
			continue
		}
		pointer := reflect.ValueOf(field)
		if _, ok := field.(repeated); ok {
			pointer = pointer.Field(0)
		}
		numbers[pointer.Pointer()] = number
	}
	message := reflect.ValueOf(c).Elem()
	var declarations []string
	for i := range message.NumField() {
		field := message.Type().Field(i)
		declarations = append(declarations, declaration(s.typeName(t, field.Type)+" "+field.Name, numbers[message.Field(i).Addr().Pointer()]))
	}
	s[message.Type().Name()] = declarations
	return message.Type().Name()
}

func (s schema) typeName(t *testing.T, typ reflect.Type) string {
	t.Helper()
	switch {
	case typ == reflect.TypeFor[[]byte]():
		return "bytes"
	case typ == reflect.TypeFor[Fault]():
		return typ.Name()
	case typ.Kind() == reflect.Slice:
		return "repeated " + s.typeName(t, typ.Elem())
	case typ.Kind() == reflect.Struct:
		return s.add(t, reflect.New(typ).Interface().(composite))
	default:
		return typ.Kind().String()
	}
}
