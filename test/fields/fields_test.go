// Package fields keeps a newer cri-api from adding an RPC, a request field or an enum value unnoticed.
package fields

import (
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/reflect/protoreflect"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const supportPage = "../../docs/cri-support.md"

func rpcs() (all []protoreflect.MethodDescriptor) {
	services := new(runtimeapi.VersionRequest).ProtoReflect().Descriptor().ParentFile().Services()
	for i := range services.Len() {
		methods := services.Get(i).Methods()
		for j := range methods.Len() {
			all = append(all, methods.Get(j))
		}
	}
	return all
}

// survey is what the requests hold. What is said of a refused or informational field holds for all below it.
type survey struct {
	fields    map[string][]string
	enumSizes map[string]int
}

func surveyRequests() survey {
	found := survey{fields: map[string][]string{}, enumSizes: map[string]int{}}
	for _, rpc := range rpcs() {
		found.visit(rpc.Input())
	}
	return found
}

func (s survey) visit(message protoreflect.MessageDescriptor) {
	name := string(message.Name())
	if _, visited := s.fields[name]; visited {
		return
	}
	for i := range message.Fields().Len() {
		field := message.Fields().Get(i)
		s.fields[name] = append(s.fields[name], string(field.Name()))
		if !slices.Contains(strings.Fields(classes[name].honoured), string(field.Name())) {
			continue
		}
		if field.IsMap() {
			field = field.MapValue()
		}
		if enum := field.Enum(); enum != nil {
			s.enumSizes[string(enum.Name())] = enum.Values().Len()
		}
		if field.Message() != nil {
			s.visit(field.Message())
		}
	}
}

func TestEveryRequestFieldIsClassedOnce(t *testing.T) {
	found := surveyRequests()
	for message, fields := range found.fields {
		class := classes[message]
		assert.ElementsMatch(t, fields, strings.Fields(class.honoured+" "+class.refused+" "+class.informational),
			"list A is the fields of %s, and list B those that are classed", message)
	}
	assert.Subset(t, slices.Collect(maps.Keys(found.fields)), slices.Collect(maps.Keys(classes)), "a classed message is in no request")
}

func TestEveryEnumValueIsKnown(t *testing.T) {
	assert.Equal(t, enumSizes, surveyRequests().enumSizes)
}

// documented returns the names in backquotes in the first column of the table under a heading.
func documented(t *testing.T, heading string) (names []string) {
	t.Helper()
	page, err := os.ReadFile(supportPage)
	require.NoError(t, err)
	_, section, found := strings.Cut(string(page), "\n## "+heading+"\n")
	require.True(t, found, "%s has no section %q", supportPage, heading)
	section, _, _ = strings.Cut(section, "\n## ")
	for _, cell := range regexp.MustCompile(`(?m)^\|[^|]*\|`).FindAllString(section, -1) {
		for _, quoted := range regexp.MustCompile("`([^`]+)`").FindAllStringSubmatch(cell, -1) {
			names = append(names, quoted[1])
		}
	}
	return names
}

func TestEveryRPCIsDocumented(t *testing.T) {
	names := documented(t, "RPCs and features")
	for _, rpc := range rpcs() {
		assert.True(t, slices.Contains(names, string(rpc.Name())), "%s lacks %s", supportPage, rpc.Name())
	}
}

func TestEveryInformationalFieldIsDocumented(t *testing.T) {
	var names []string
	for message, class := range classes {
		for field := range strings.FieldsSeq(class.informational) {
			names = append(names, message+"."+field)
		}
	}
	assert.ElementsMatch(t, names, documented(t, "Informational fields"))
}
